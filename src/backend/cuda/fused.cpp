// Writes a kernel for each fused loop.

#include <algorithm>
#include <map>

#include "backend/cuda/launch.h"
#include "base/numeric.h"
#include "base/text.h"
#include "graph/graph.h"

namespace shoal::detail::cuda {
namespace {

enum class Domain : std::uint8_t { numbers, integers, floats };

struct Formula {
  Domain domain;
  /// With the operands as {0} and {1}.
  std::string_view code;
};

const std::map<std::string_view, Formula>& formulas() {
  using enum Domain;
  static const auto& table = *std::make_unique<std::map<std::string_view, Formula>>(
                                  std::map<std::string_view, Formula>{
                                      {"add", {numbers, "Sum()({0}, {1})"}},
                                      {"subtract", {numbers, "difference({0}, {1})"}},
                                      {"multiply", {numbers, "Product()({0}, {1})"}},
                                      {"maximum", {numbers, "Maximum()({0}, {1})"}},
                                      {"minimum", {numbers, "Minimum()({0}, {1})"}},
                                      {"negate", {numbers, "negate({0})"}},
                                      {"abs", {numbers, "magnitude({0})"}},
                                      {"sign", {numbers, "sign({0})"}},
                                      {"remainder", {numbers, "floor_remainder({0}, {1})"}},
                                      {"floor_divide", {numbers, "floor_quotient({0}, {1})"}},
                                      {"pow", {numbers, "power({0}, {1})"}},
                                      {"equal", {numbers, "{0} == {1}"}},
                                      {"not_equal", {numbers, "{0} != {1}"}},
                                      {"less", {numbers, "{0} < {1}"}},
                                      {"less_equal", {numbers, "{0} <= {1}"}},
                                      {"bitwise_and", {integers, "{0} & {1}"}},
                                      {"bitwise_or", {integers, "{0} | {1}"}},
                                      {"bitwise_xor", {integers, "{0} ^ {1}"}},
                                      {"left_shift", {integers, "shift_left({0}, {1})"}},
                                      {"right_shift", {integers, "shift_right({0}, {1})"}},
                                      {"divide", {floats, "{0} / {1}"}},
                                      {"atan2", {floats, "atan2({0}, {1})"}},
                                      {"floor", {floats, "floor({0})"}},
                                      {"ceil", {floats, "ceil({0})"}},
                                      {"round", {floats, "rint({0})"}},
                                      {"sqrt", {floats, "sqrt({0})"}},
                                      {"rsqrt", {floats, "1 / sqrt({0})"}},
                                      {"exp", {floats, "exp({0})"}},
                                      {"expm1", {floats, "expm1({0})"}},
                                      {"log", {floats, "log({0})"}},
                                      {"log1p", {floats, "log1p({0})"}},
                                      {"sin", {floats, "sin({0})"}},
                                      {"cos", {floats, "cos({0})"}},
                                      {"tan", {floats, "tan({0})"}},
                                      {"tanh", {floats, "tanh({0})"}},
                                      {"erf", {floats, "erf({0})"}},
                                      {"erf_inv", {floats, "inverse_erf({0})"}},
                                  })
                                  .release();
  return table;
}

/// Empty for a cast that has to go through f32.
std::string cast_code(DType from, DType to) {
  if (from == to) return "{0}";
  if (is_half(from) || is_half(to)) {
    if (from == DType::f32) return fmt::format("to_half<{}>({{0}})", type_name(to));
    return to == DType::f32 ? "widen({0})" : "";
  }
  return to == DType::boolean ? "{0} != 0" : fmt::format("convert<{}>({{0}})", type_name(to));
}

/// Empty if there is none.
std::string code_of(std::string_view op, const Attributes& attributes, DType operands) {
  if (op == "cast") return cast_code(operands, attributes.dtype("dtype"));
  if (op == "bitcast") return fmt::format("bit_cast<{}>({{0}})", type_name(attributes.dtype("dtype")));
  if (op == "where") return "{0} != 0 ? {1} : {2}";
  const auto found = formulas().find(op);
  if (found == formulas().end() || is_half(operands)) return "";
  const auto [domain, code] = found->second;
  return domain == Domain::numbers || (domain == Domain::floats) == is_floating(operands) ? std::string(code)
                                                                                          : "";
}

/// Each thread loads several elements before it uses any, since one load at a time leaves most of the
/// memory's bandwidth idle.
class LoopWriter {
 public:
  explicit LoopWriter(const KernelSpec& spec)
      : body_(*spec.attributes.graph("body")),
        size_(spec.outputs.front().size()),
        names_(body_.value_count()) {
    constexpr std::int64_t kElementsPerThread = 4;
    constexpr std::size_t kMostNodesUnrolled = 64;
    if (body_.nodes().size() <= kMostNodesUnrolled) each_ = kElementsPerThread;
    for (std::size_t i = 0; i < spec.inputs.size(); ++i) add_input(i, spec.inputs[i]);
    for (const Node& node : body_.nodes()) add_node(node);
    for (std::size_t i = 0; i < spec.outputs.size(); ++i) {
      pointers_ += fmt::format("  {}* out{};\n", type_name(spec.outputs[i].dtype), i);
      work_ += fmt::format("      out{}[i] = {};\n", i, names_[body_.outputs()[i]]);
    }
  }

  [[nodiscard]] Launch launch() const {
    const std::string loop = fmt::format(
        "#pragma unroll\n    for (int k = 0; k < {}; ++k) {{\n      const i64 i = first + k * {};\n"
        "      if (i >= size) continue;\n",
        each_, kBlockThreads);
    const std::string code = fmt::format(
        "struct Fused {{\n{}  i64 size;\n{}\n  void operator()() const {{\n"
        "    const i64 first = i64(blockIdx.x) * {} + threadIdx.x;\n{}{}{}    }}\n{}{}    }}\n  }}\n}};\n",
        pointers_, strides_, each_ * kBlockThreads, registers_, loop, loads_, loop, work_);
    return {{"elementwise", "Fused", code},
            body_.inputs().size() + body_.outputs().size(),
            ceil_div(size_, each_ * kBlockThreads) * kBlockThreads,
            numbers_};
  }

 private:
  void add_input(std::size_t index, const Layout& layout) {
    const std::string_view type = type_name(layout.dtype);
    std::string& name = names_[body_.inputs()[index]];
    pointers_ += fmt::format("  const {}* in{};\n", type, index);
    if (layout.collapsed().strides == Shape{0}) {
      name = fmt::format("x{}", index);
      registers_ += fmt::format("    const {} {} = *in{};\n", type, name, index);
      return;
    }
    name = fmt::format("x{}[k]", index);
    registers_ += fmt::format("    {} x{}[{}] = {{}};\n", type, index, each_);
    if (!layout.is_dense()) strides_ += fmt::format("  {} at{};\n", add_strides(layout, numbers_), index);
    loads_ += fmt::format("      {} = in{}[{}];\n", name, index,
                          layout.is_dense() ? "i" : fmt::format("at{}(i)", index));
  }

  void add_node(const Node& node) {
    const auto operand = [&](std::size_t i) { return i < node.inputs.size() ? names_[node.inputs[i]] : ""; };
    const std::string code = code_of(node.op, node.attributes, body_.type(node.inputs.back()).dtype);
    const ValueId result = node.outputs.front();
    names_[result] = fmt::format("v{}", result);
    work_ += fmt::format("      const {} {} = {};\n", type_name(body_.type(result).dtype), names_[result],
                         fmt::format(fmt::runtime(code), operand(0), operand(1), operand(2)));
  }

  const Graph& body_;
  std::int64_t size_;
  std::int64_t each_ = 1;
  Words numbers_{size_};
  /// By value.
  std::vector<std::string> names_;
  std::string pointers_, strides_, registers_, loads_, work_;
};

class Fused final : public Kernel {
 public:
  explicit Fused(const KernelSpec& spec)
      : launch_(LoopWriter(spec).launch()), inputs_(spec.inputs), outputs_(spec.outputs) {}

  void run(const KernelCall& call) const override { launch_(call); }

  /// The compiler may take pointers to different types for different memory.
  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    return inputs_[input].dtype == outputs_[output].dtype;
  }

 private:
  Launch launch_;
  std::vector<Layout> inputs_;
  Types outputs_;
};

const Registration kFused({.op = kFusedOp, .bind = bind_kernel<Fused>});

}  // namespace

bool is_fusible(std::string_view op, const Attributes& attributes, const Types& inputs) {
  return !inputs.empty() && !code_of(op, attributes, inputs.back().dtype).empty();
}

}  // namespace shoal::detail::cuda
