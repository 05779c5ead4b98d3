#pragma once

// The built-in models, their default recipes, and text generation. shoal/model_family.h adds a model.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/array.h"
#include "shoal/detail/listed_fields.h"
#include "shoal/lora.h"
#include "shoal/mesh.h"
#include "shoal/named_enum.h"
#include "shoal/nn.h"
#include "shoal/optim.h"
#include "shoal/settings.h"
#include "shoal/tree.h"

namespace shoal::models {

/// The sizes of a built-in model. Those that its kind has no use for stay empty or 0.
struct Spec {
  /// The name of a family: "linear", "mlp", "cnn", "resnet", "gpt", "llama", "lstm", or one that the program
  /// has registered.
  std::string kind{};
  /// One example, such as [28, 28, 1]. Text models go by `context` instead.
  Shape input{};
  /// The number of classes, or the size of the vocabulary.
  std::int64_t outputs = 0;
  /// mlp, cnn: the widths of the hidden dense layers. resnet: the channels of each stage. llama: the width of
  /// the MLP, which is otherwise 8/3 of `width`.
  std::vector<std::int64_t> hidden{};
  /// cnn: stages of convolution and pooling. gpt, llama: blocks. lstm: stacked layers.
  std::int64_t layers = 0;
  /// gpt, llama.
  std::int64_t heads = 0;
  /// cnn: the channels of the first stage, doubled by each later one. resnet: those of the first convolution.
  /// gpt, llama, lstm: features per token.
  std::int64_t width = 0;
  /// gpt, llama, lstm: the length of a training sequence, which is also the most that the first two can see.
  std::int64_t context = 0;
  /// All but linear.
  double dropout = 0;
  /// linear, mlp: the last features are numbers of categories, and each has an embedding with this many rows.
  std::vector<std::int64_t> embeddings{};
  /// llama: the heads of keys and values, which groups of the other heads share. Default: 0, as many as
  /// those.
  std::int64_t kv_heads = 0;
  /// The family's own settings, such as a llama's "rope_theta", under the keys of its config.json.
  Settings options{};
  /// Any family with dense layers: the adapters that it has. Without `layers`, the family chooses them.
  nn::LoraOptions lora{};

  /// Whether the model predicts the next token, rather than a class.
  [[nodiscard]] bool reads_text() const;

  friend bool operator==(const Spec&, const Spec&) = default;
};

/// Throws, naming the size at fault, unless a model can be built from `spec`.
void validate(const Spec& spec);
/// Validates `spec` and counts the elements of all arrays, without computing any.
std::int64_t parameter_count(const Spec& spec);

/// How a Network of these sizes is cut along the tensor axis of a mesh.
TensorSplits tensor_splits(const Spec& spec);

enum class OptimizerKind : std::uint8_t { sgd, momentum, nesterov, adagrad, rmsprop, adam, adamw };
const EnumNames& names_of(OptimizerKind);

/// How a model is trained.
struct Recipe {
  /// For `warmup_steps`: a tenth of the run, and at most 100 steps.
  static constexpr std::int64_t kAutomaticWarmup = -1;

  std::int64_t batch = 0;
  /// The length of training. One of the two is 0.
  std::int64_t steps = 0, epochs = 0;
  NamedEnum<OptimizerKind> optimizer = OptimizerKind::adamw;
  /// The peak of the schedule.
  double learning_rate = 1e-3;
  /// `beta1` is also the momentum of "momentum" and "nesterov".
  double beta1 = 0.9, beta2 = 0.999;
  /// Applies to "adamw" alone.
  double weight_decay = 0;
  bool decay_matrices_only = false;
  std::int64_t warmup_steps = 0;
  /// A cosine decay ends at this share of `learning_rate`; 1 keeps the rate constant.
  double final_fraction = 1;
  /// The limit on the global gradient norm; 0 for none.
  double clip_norm = 0;

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

/// The length of the warm-up in a run of `total_steps`.
std::int64_t warmup_steps(const Recipe& recipe, std::int64_t total_steps);
/// The learning rate of a run of `total_steps`. A run shorter than the warm-up ends during it.
optim::Schedule make_schedule(const Recipe& recipe, std::int64_t total_steps);
optim::Optimizer make_optimizer(const Recipe& recipe, std::int64_t total_steps);

struct Preset {
  /// Without `input` and `outputs`, which come from the data.
  Spec spec;
  Recipe recipe;
  /// The peak learning rate for a run that starts from trained weights.
  double fine_tuning_rate = 0;
  /// The vocabulary that `shoal plan` and `shoal bench` assume, if it is not one of characters.
  std::int64_t usual_vocabulary = 0;
  /// The default of `--augment`.
  std::vector<std::string> augment{};
};

/// Those of all families, such as "mlp" and "gpt-small".
std::vector<std::string> preset_names();
/// A family's name stands for its first preset, as "gpt" does for "gpt-tiny". The error lists the names.
Preset preset(std::string_view name);

class Architecture;

/// A model of any family. It is a tree, whose paths are those of the family's own struct after "model.".
class Network {
 public:
  static Network init(const Array& key, const Spec& spec);

  Network() = default;
  /// `model` is a tree with `Array operator()(const Array& inputs, nn::Pass& pass)`. This is defined in
  /// shoal/model_family.h.
  template <class Model>
  static Network of(const Spec& spec, const Model& model);

  /// The logits. Images of u8 are scaled to [0, 1], and floats are taken as they are. Tokens are integers.
  /// A training pass may change the model's state, as batch norm does.
  Array operator()(const Array& inputs, nn::Pass& pass);
  /// The same. It throws if the pass would change the state, which would be lost.
  Array operator()(const Array& inputs, nn::Pass& pass) const;

  [[nodiscard]] const Architecture& architecture() const;
  /// The same model without adapters; see `nn::merge_lora`.
  [[nodiscard]] Network merged() const;

  // These stand in for SHOAL_FIELDS, since all three fields have their paths under "model".
  auto shoal_fields() { return std::tie(kind_, leaves_, statics_); }
  [[nodiscard]] auto shoal_fields() const { return std::tie(kind_, leaves_, statics_); }
  static constexpr std::string_view shoal_field_names() { return "model, model, model"; }
  SHOAL_OTHER_FIELDS(architecture_)

 private:
  /// To the functions on trees it is a map from paths to arrays, but it keeps the order of the family's
  /// struct.
  struct Leaves : std::vector<std::pair<std::string, Array>> {
    using mapped_type = Array;
  };
  struct Flattener;

  std::string kind_;
  Leaves leaves_;
  std::map<std::string, std::variant<std::int64_t, double, std::string>> statics_;
  std::shared_ptr<const Architecture> architecture_;
};

struct SamplingOptions {
  std::uint64_t seed = 0;
  /// The logits are divided by it; 0 always takes the likeliest token.
  double temperature = 1;
  /// Draws among this many of the likeliest tokens; 0 for all.
  std::int64_t top_k = 0;
  /// Draws among the fewest likeliest of those that together have this probability.
  double top_p = 1;
  /// Makes each token of the text so far less likely: its logit is divided by this, or if negative
  /// multiplied.
  double repetition_penalty = 1;
  /// Taken off the logit of each token that has been drawn: once, and for each time.
  double presence_penalty = 0, frequency_penalty = 0;
};

/// Continues a text, token by token. A gpt or a llama keeps the keys and values of the text so far. Once that
/// is longer than its context, it reads the last `context` tokens anew for each one.
class Generator {
 public:
  /// `network` reads text, and `prompt` has at least one token. No `devices` means all.
  Generator(const Network& network, const std::vector<std::int32_t>& prompt,
            const SamplingOptions& options = {}, const std::vector<Device>& devices = {});
  Generator(Generator&& other) noexcept;
  Generator& operator=(Generator&& other) noexcept;
  ~Generator();

  std::int32_t next();
  [[nodiscard]] std::size_t compile_count() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal::models
