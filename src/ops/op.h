#pragma once

// An op with its rules, and the one point through which every op is run or recorded.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/storage.h"

namespace shoal::detail {

struct Op;

/// One flag for each input, or for each output.
using Mask = std::vector<bool>;

/// What a vjp rule is given. The rule returns a cotangent for each wanted input; `Array()` is zero.
struct Backward {
  const Attributes& attributes;
  const Arrays& inputs;
  const Arrays& outputs;
  const Arrays& cotangents;
  const Mask& wanted;

  [[nodiscard]] const Array& x(std::size_t index = 0) const { return inputs[index]; }
  [[nodiscard]] const Array& y() const { return outputs.front(); }
  [[nodiscard]] const Array& g() const { return cotangents.front(); }
};

/// Which inputs need a cotangent, and which outputs may get one.
struct Activity {
  Mask wanted;
  Mask seeded;
};

struct Linearization {
  Arrays outputs;
  /// From one cotangent per output to one per input. `Array()` is zero on both sides.
  std::function<Arrays(const Arrays&)> pullback;
};

/// The axis of a vmap or a pmap.
struct MapAxis {
  std::string name;
  std::int64_t size = 0;
};

/// Values under vmap. Those that are mapped have the axis in front.
struct Batched {
  Arrays values;
  Mask mapped;
};

/// What a batching rule is given.
struct Batching {
  const Op& op;
  const Attributes& attributes;
  const Arrays& inputs;
  const Mask& mapped;
  const MapAxis& axis;

  /// An input with the axis in front, repeated if it is not mapped.
  [[nodiscard]] Array spread(std::size_t index) const;
  [[nodiscard]] Arrays spread() const;
  [[nodiscard]] bool only_mapped(std::size_t index) const;
};

/// Rules are written in ordinary ops, so that they can be transformed again.
struct Op {
  std::string name;
  /// The output types. It throws for inputs that the op refuses.
  std::function<Types(const Attributes&, const Types&)> infer;
  /// What the op's callers here see to, and so what `infer` and the kernels trust. A server asks this of
  /// every node that it receives, and refuses an op without it.
  std::function<bool(const Attributes&, const Types&)> accepts{};

  /// With neither this nor `linearize`, the decomposition is differentiated.
  std::function<Arrays(const Backward&)> vjp{};
  /// For ops whose forward pass changes when it is differentiated.
  std::function<Linearization(const Attributes&, const Arrays&, const Activity&)> linearize{};
  /// Where it is missing or declines, vmap maps the decomposition, or else loops.
  std::function<std::optional<Batched>(const Batching&)> batch{};
  /// The same in simpler ops, for back ends that have no kernel.
  std::function<Arrays(const Attributes&, const Arrays&)> decompose{};
  /// For ops that only rearrange their one input: where an output lies in it, if strides can say so.
  std::function<std::optional<Layout>(const Attributes&, const Layout&, std::size_t output)> view{};
  /// For ops that bring their own kernel, which gets dense inputs. See `host_kernel`.
  std::function<KernelPtr(const KernelSpec&, const Backend&)> kernel{};
  /// The arithmetic of an op that does much of it for each element. A multiply-add counts as two.
  double (*flops)(const KernelSpec&) = nullptr;

  /// Inputs broadcast, and each output element depends on the matching input elements alone.
  bool elementwise = false;
  bool blocks_gradient = false;
  /// Never dropped, merged or reordered.
  bool has_effects = false;
};

/// Keeps `op` until the process ends. Throws if its name is taken.
const Op& define_op(Op op);
const Op& find_op(std::string_view name);

/// Records the op if this thread is tracing, and otherwise runs it.
Arrays apply_op(const Op& op, const Attributes& attributes, const Arrays& inputs);

/// `apply_op` for an op with one output.
inline Array call(const Op& op, const Attributes& attributes, const Arrays& inputs) {
  return apply_op(op, attributes, inputs).front();
}

/// Whether the node's op, or one in a nested graph, has effects.
bool has_effects(const Node& node);

}  // namespace shoal::detail
