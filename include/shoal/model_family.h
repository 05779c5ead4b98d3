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
#include "shoal/jit.h"
#include "shoal/manipulation.h"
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

/// How a family's models are stored in the folders of Hugging Face's `transformers`.
struct HuggingFaceFormat {
  /// As in config.json: "gpt2" and "GPT2LMHeadModel".
  std::string model_type, architecture;
  /// The keys of config.json that hold the sizes.
  std::vector<std::pair<std::string, std::int64_t Spec::*>> sizes;
  /// The keys that would change the result, each with the values that the family computes. The first is
  /// written, and is the default of `transformers`.
  std::function<std::map<std::string, std::vector<Setting>>(const Spec&)> required;
  /// Keys that are only written.
  std::function<Settings(const Spec&)> written;
  /// What a model with an output layer has before the names of its other tensors.
  std::string prefix;
  /// From a path to a tensor's name: each pair in turn replaces its first text by its second, once.
  std::vector<std::pair<std::string, std::string>> renamings;
  /// The endings of the names of tensors that are no weights.
  std::vector<std::string> ignored;
  /// A tensor that a file may hold, and the other whose copy it then has to be.
  std::pair<std::string, std::string> tied;
};

struct Family {
  /// Its name, for `Spec::kind`.
  std::string kind;
  Inputs inputs = Inputs::features;
  /// Which of "hidden", "layers", "heads", "width" and "embeddings" it has. A Spec that gives another is
  /// refused.
  std::vector<std::string> sizes{};
  /// For tokens: whether it has weights for each position, and so never sees more than its context.
  bool has_positions = false;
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

  // The rest is for generating text from one sequence, in evaluation passes.

  /// What the model remembers before the first token. Nothing for a model that keeps no cache.
  [[nodiscard]] virtual std::optional<Arrays> empty_cache(const Arrays& leaves) const = 0;
  /// The logits after `ids` [1, time], which follow the `start` tokens that `cache` has seen and are added to
  /// it.
  virtual Array extend(const Arrays& leaves, const Array& ids, const Array& start, Arrays& cache) const = 0;
  /// The logits after the token at the integer scalar `last` of `ids` [1, time].
  [[nodiscard]] virtual Array logits_after(const Arrays& leaves, const Array& ids,
                                           const Array& last) const = 0;

 private:
  Spec spec_;
};

/// A model of text needs only its call operator. It generates sooner with either of these:
///
///     Cache empty_cache() const;  // Any tree.
///     Array extend(const Array& ids, const Array& start, Cache& cache) const;
///
///     Array logits_after(const Array& ids, const Array& last) const;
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

  [[nodiscard]] std::optional<Arrays> empty_cache(const Arrays& leaves) const override {
    if constexpr (kHasCache) return tree_leaves(tree_unflatten(like_, leaves).empty_cache());
    return std::nullopt;
  }

  Array extend(const Arrays& leaves, const Array& ids, const Array& start, Arrays& cache) const override {
    if constexpr (kHasCache) {
      const Model model = tree_unflatten(like_, leaves);
      auto own = tree_unflatten(model.empty_cache(), cache);
      Array logits = model.extend(ids, start, own);
      cache = tree_leaves(own);
      return logits;
    }
    throw InvalidArgument(spec().kind + " keeps no cache. Call logits_after.");
  }

  [[nodiscard]] Array logits_after(const Arrays& leaves, const Array& ids, const Array& last) const override {
    Model model = tree_unflatten(like_, leaves);
    if constexpr (requires { model.logits_after(ids, last); }) {
      return model.logits_after(ids, last);
    } else {
      nn::Pass pass = nn::Pass::evaluation();
      return take(model(ids, pass)[0], last, 0);
    }
  }

 private:
  static constexpr bool kHasCache = requires(const Model& model) { model.empty_cache(); };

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
