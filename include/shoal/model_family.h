#pragma once

// Adding a kind of model. A family is one struct and one registration. From then on `Network::init`, `preset`
// and all of shoal/tasks.h know it by name, and so does `shoal` if the family is compiled into the library.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/autodiff.h"
#include "shoal/data.h"
#include "shoal/detail/listed_fields.h"
#include "shoal/error.h"
#include "shoal/images.h"
#include "shoal/jit.h"
#include "shoal/manipulation.h"
#include "shoal/model_config.h"
#include "shoal/models.h"
#include "shoal/settings.h"

namespace shoal::models {

/// Gives a new random key on every call, for a model's first weights.
class Keys {
 public:
  explicit Keys(Array key) : key_(std::move(key)) {}
  Array next();

 private:
  Array key_;
  int drawn_ = 0;
};

/// What one example of a family is.
enum class Inputs : std::uint8_t {
  /// Numbers in any shape: the features of a table's row, an image or an array.
  features,
  /// [height, width, channels], or [height, width].
  images,
  /// Integers [time]. The model gives logits [batch, time, vocabulary], and must not look ahead.
  tokens,
};

/// How a model's leaves are stored in the files of Hugging Face's libraries.
struct TensorNames {
  /// What a model with an output layer has before the names of its other tensors.
  std::string prefix{};
  /// From a path to a tensor's name: each pair in turn replaces its first text by its second, once.
  std::vector<std::pair<std::string, std::string>> renamings{};
  /// Whether a "weight" has its outputs and its inputs first, as in PyTorch's own layers.
  bool has_outputs_first = false;
  /// The endings of the names of tensors that are no weights.
  std::vector<std::string> ignored{};
  /// A tensor that a file may hold, and the other whose copy it then has to be, or whose place it takes.
  std::pair<std::string, std::string> tied{};
};

/// How a family's models are stored in such folders.
struct HuggingFaceFormat {
  /// The values of "model_type" in config.json, or for `timm` of "architecture".
  std::vector<std::string> model_types;
  /// Gives the sizes. It has to honour each key that would change the result, or refuse it.
  std::function<Spec(const ModelConfig&)> read;
  /// For a model of text: the config.json of an export.
  std::function<Settings(const Spec&)> write{};
  std::function<TensorNames(const Spec&)> tensors;
  /// For a model of images: how it was shown pictures.
  std::function<data::ImageFit(const ModelConfig&)> fit{};
};

struct Family {
  /// Its name, for `Spec::kind`.
  std::string kind;
  Inputs inputs = Inputs::features;
  /// Which of "hidden", "layers", "heads", "kv-heads", "width" and "embeddings" it has. A Spec that gives
  /// another is refused.
  std::vector<std::string> sizes{};
  /// For tokens: whether it counts positions, and so never sees more than its context.
  bool has_positions = false;
  /// For tokens: the length in which trained weights read a text, where their context is far longer.
  std::int64_t usual_window = 0;
  /// The default of `nn::LoraOptions::layers`.
  std::vector<std::string> lora_layers{};
  /// For images: the path of the output layer, if the rest can go on with other classes and sizes of images.
  std::string head{};
  /// The names that users train it by.
  std::vector<std::pair<std::string, Preset>> presets{};
  /// Throws InvalidArgument for sizes that are positive, and still give no model.
  std::function<void(const Spec&)> check{};
  /// Makes the first weights, and returns `Network::of` them.
  std::function<Network(Keys& keys, const Spec& spec)> init{};
  /// The paths begin with "model.". Without it, every device of a tensor axis holds the whole model.
  std::function<TensorSplits(const Spec&)> splits{};
  std::optional<HuggingFaceFormat> hugging_face{};
};

/// Throws if its name, or that of a preset, is taken. It returns true, to initialise a static variable with.
bool register_family(Family family);
/// The error lists the names.
const Family& find_family(std::string_view kind);
/// Sorted by name.
std::vector<const Family*> families();

// For presets.

/// AdamW at 1e-3 with a little weight decay, in batches of 128.
Recipe image_recipe(std::int64_t epochs);
/// AdamW with a warm-up, clipping, and weight decay on matrices.
Recipe text_recipe(std::int64_t batch, std::int64_t steps, double learning_rate, double beta2);

/// Runs `block()` as element `index` of the list `field`. That makes it a layer which a pipeline can place,
/// and puts it under `remat` if the pass asks for that. The block must not assign state.
template <class Block>
auto run_block(const std::string& field, std::size_t index, const nn::Pass& pass, const Block& block) {
  const NamedScope scope(field + '.' + std::to_string(index));
  return pass.remat ? remat(block)() : block();
}

/// [batch, time, width] to [batch, width].
inline Array last_in_time(const Array& x) {
  return squeeze(slice_in_dim(x, x.shape(1) - 1, x.shape(1), 1), 1);
}

/// What a Network does with its leaves, whatever its family's struct is.
class Architecture {
 public:
  explicit Architecture(Spec spec) : spec_(std::move(spec)) {}
  Architecture(const Architecture&) = delete;
  Architecture& operator=(const Architecture&) = delete;
  virtual ~Architecture() = default;

  [[nodiscard]] const Spec& spec() const { return spec_; }
  /// Whether a training pass may assign leaves.
  [[nodiscard]] virtual bool has_state() const = 0;
  virtual Array forward(Arrays& leaves, const Array& inputs, nn::Pass& pass) const = 0;

  /// The model with the adapters of `lora`, and with its own merged into its weights.
  [[nodiscard]] virtual Network adapted(const Arrays& leaves, const Array& key,
                                        const nn::LoraOptions& lora) const = 0;
  [[nodiscard]] virtual Network merged(const Arrays& leaves) const = 0;

  // The rest is for generating text, in evaluation passes.

  /// What the model remembers of `batch` sequences before their first token, with room for `capacity`
  /// positions. The first axis of each leaf counts the sequences. Nothing for a model that keeps no cache.
  [[nodiscard]] virtual std::optional<Arrays> empty_cache(const Arrays& leaves, std::int64_t batch,
                                                          std::int64_t capacity) const = 0;
  /// The logits [batch, vocabulary] after the last of `ids` [batch, time], which are added to `cache` at
  /// `positions`. A position of -1 marks padding. A model without positions gets one token at a time.
  virtual Array extend(const Arrays& leaves, const Array& ids, const Array& positions,
                       Arrays& cache) const = 0;

 private:
  Spec spec_;
};

/// A model of text needs only its call operator. It generates sooner with these two; see Architecture.
///
///     Cache empty_cache(std::int64_t batch, std::int64_t capacity) const;  // Any tree.
///     Array extend(const Array& ids, const Array& positions, Cache& cache) const;
template <class Model>
class ArchitectureOf final : public Architecture {
 public:
  ArchitectureOf(Spec spec, const Model& model)
      : Architecture(std::move(spec)), like_(detail::skeleton_of(model)) {}

  [[nodiscard]] bool has_state() const override {
    return !std::is_invocable_v<const Model&, const Array&, nn::Pass&>;
  }

  Array forward(Arrays& leaves, const Array& inputs, nn::Pass& pass) const override {
    Model model = tree_unflatten(like_, leaves);
    Array outputs = model(inputs, pass);
    leaves = tree_leaves(model);
    return outputs;
  }

  [[nodiscard]] Network adapted(const Arrays& leaves, const Array& key,
                                const nn::LoraOptions& lora) const override {
    return Network::of(spec(), nn::add_lora(tree_unflatten(like_, leaves), key, lora));
  }

  [[nodiscard]] Network merged(const Arrays& leaves) const override {
    Spec plain = spec();
    plain.lora = {};
    return Network::of(plain, nn::merge_lora(tree_unflatten(like_, leaves)));
  }

  [[nodiscard]] std::optional<Arrays> empty_cache(const Arrays& leaves, std::int64_t batch,
                                                  std::int64_t capacity) const override {
    if constexpr (kHasCache) return tree_leaves(tree_unflatten(like_, leaves).empty_cache(batch, capacity));
    return std::nullopt;
  }

  Array extend(const Arrays& leaves, const Array& ids, const Array& positions, Arrays& cache) const override {
    if constexpr (kHasCache) {
      const Model model = tree_unflatten(like_, leaves);
      auto own = tree_unflatten(model.empty_cache(1, 1), cache);
      Array logits = model.extend(ids, positions, own);
      cache = tree_leaves(own);
      return logits;
    }
    throw InvalidArgument(spec().kind + " keeps no cache. Call forward.");
  }

 private:
  static constexpr bool kHasCache = requires(const Model& model) { model.empty_cache(1, 1); };

  Model like_;
};

struct Network::Flattener : detail::PathVisitor {
  void leaf(const Array& leaf) { network.leaves_.emplace_back(path, leaf); }
  template <class T>
  void static_value(const T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      network.statics_[path] = static_cast<double>(value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      network.statics_[path] = value;
    } else {
      network.statics_[path] = static_cast<std::int64_t>(value);
    }
  }

  Network network;
};

template <class Model>
Network Network::of(const Spec& spec, const Model& model) {
  static_assert(detail::lists_all_arrays<Model>(),
                "a struct in this model has arrays that its SHOAL_FIELDS leaves out");
  Flattener flattener;
  detail::walk(model, flattener);
  flattener.network.kind_ = spec.kind;
  flattener.network.architecture_ = std::make_shared<const ArchitectureOf<Model>>(spec, model);
  return std::move(flattener.network);
}

}  // namespace shoal::models
