// The fused loop: its ops run one after another on a tile that stays in the L1 cache, so that memory is
// passed over once and there is no code to generate. A tile of about 512 elements is too short for the
// hardware's prefetcher to get ahead, so each op prefetches for itself.
//
// A loop can also sum the columns of its values, and one kernel can run the loops of many arrays.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "backend/cpu/instruction.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/row_sums.h"
#include "backend/cpu/scratch.h"
#include "backend/cpu/strided.h"
#include "backend/cpu/transposing_copy.h"
#include "base/numeric.h"
#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail::cpu {
namespace {

constexpr std::int64_t kTile = 512;
/// From here on, the widest vectors repay a call.
constexpr std::int64_t kShortestFill = 32;

using Gather = void (*)(const Layout&, const std::byte* source, std::int64_t first, std::int64_t count,
                        std::byte* tile);

template <class T>
void gather(const Layout& layout, const std::byte* source, std::int64_t first, std::int64_t count,
            std::byte* tile) {
  const std::int64_t stride = layout.strides.back();
  for_each_run(layout, first, count, [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
    const T* from = reinterpret_cast<const T*>(source) + offset;
    T* to = reinterpret_cast<T*>(tile) + done;
    if (stride == 1) {
      std::memcpy(to, from, length * sizeof(T));
    } else if (stride == 0 && sizeof(T) == sizeof(float) && length >= kShortestFill) {
      fill_words(reinterpret_cast<std::byte*>(to), length, reinterpret_cast<const std::byte*>(from));
    } else if (stride == 0) {
      const T value = *from;
#pragma omp simd
      for (std::int64_t i = 0; i < length; ++i) to[i] = value;
    } else {
      for (std::int64_t i = 0; i < length; ++i) to[i] = from[i * stride];
    }
  });
}

/// The largest even part of a long row that makes a tile, if there is one.
std::optional<std::int64_t> part_of_row(std::int64_t width) {
  for (std::int64_t parts = ceil_div(width, kTile); width / parts >= kTile / 4; ++parts) {
    if (width % parts == 0) return width / parts;
  }
  return std::nullopt;
}

/// A tile of whole rows, or of an even part of one, lets a bias or a slice be read with no copy per tile.
std::int64_t choose_tile(std::span<const Layout> inputs) {
  for (const Layout& input : inputs) {
    const Layout runs = input.collapsed();
    if (runs.rank() == 1 || runs.strides.back() != 1) continue;
    const std::int64_t width = runs.shape.back();
    if (width <= kTile) return kTile / width * width;
    if (const auto part = part_of_row(width)) return *part;
  }
  return kTile;
}

/// The same for a loop that sums its columns, whose tiles must not straddle a block of rows.
std::int64_t choose_tile(std::int64_t width) {
  if (width > kTile) return part_of_row(width).value_or(width);
  return width *
         std::min<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(kTile / width)), kRowsOfBlock);
}

double parameter_of(const Attributes& attributes) {
  for (const auto& [name, value] : attributes) {
    if (const auto* number = std::get_if<double>(&value)) return *number;
  }
  return 0;
}

/// What a loop does with each tile. A register is the memory of one tile.
struct LoopBody {
  struct Step {
    /// Null for the sum of columns, whose `output` gets the result only when all tiles are done.
    Instruction instruction;
    ValueIds operands;
    ValueId result;
    std::size_t element_bytes;
    double parameter = 0;
    /// Where the result goes: to an output, or else to the register `home`. For a sum, `home` is its number.
    std::optional<std::size_t> output{};
    std::size_t home = 0;
  };

  /// The first registers are those of the inputs.
  explicit LoopBody(const Graph& graph)
      : inputs(graph.inputs()),
        outputs(graph.outputs().size()),
        values(graph.value_count()),
        registers(inputs.size()) {
    for (ValueId value = 0; value < values; ++value)
      widest = std::max(widest, size_of(graph.type(value).dtype));
    add_steps(graph);
    assign_registers();
  }

  ValueIds inputs;
  std::size_t outputs, values, registers;
  std::size_t widest = 1;
  std::vector<Step> steps;
  /// The outputs that are sums.
  std::vector<std::size_t> sums;
  /// By value: the last step that reads it.
  std::vector<std::size_t> last_read;

 private:
  void add_steps(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      const bool is_sum = node.op == "reduce_sum";
      if (is_sum && std::ranges::count(graph.outputs(), node.outputs[0]) == 0) continue;
      steps.push_back(
          {is_sum ? nullptr : find_instruction(node.op, node.attributes, graph.types(node.inputs)),
           node.inputs, node.outputs[0], size_of(graph.type(node.outputs[0]).dtype),
           parameter_of(node.attributes)});
    }
    for (std::size_t output = 0; output < outputs; ++output) {
      const ValueId value = graph.outputs()[output];
      const DType dtype = graph.type(value).dtype;
      auto writer = std::ranges::find(steps, value, &Step::result);
      if (writer == steps.end() || writer->output)
        writer = steps.insert(steps.end(), {copy_instruction(dtype), {value}, values++, size_of(dtype)});
      writer->output = output;
      if (writer->instruction != nullptr) continue;
      writer->home = sums.size();
      sums.push_back(output);
    }
  }

  void assign_registers() {
    last_read.resize(values);
    for (std::size_t index = 0; index < steps.size(); ++index) {
      for (const ValueId value : steps[index].operands) last_read[value] = index;
    }
    std::vector<std::optional<std::size_t>> held(values);
    std::vector<std::size_t> free;
    for (std::size_t index = 0; index < steps.size(); ++index) {
      Step& step = steps[index];
      // The result is placed first: one of another width must not share a register with an operand.
      if (!step.output) {
        if (free.empty()) free.push_back(registers++);
        held[step.result] = step.home = free.back();
        free.pop_back();
      }
      for (const ValueId value : step.operands) {
        if (last_read[value] != index) continue;
        if (const auto home = std::exchange(held[value], std::nullopt)) free.push_back(*home);
      }
    }
  }
};

/// One loop: a body's run over one set of operands. Its elements are cut into units, of which tasks take
/// some.
class LoopPass {
 public:
  /// `width` is 0 unless the body has sums. Then a unit is a block of rows, with partial sums of its own.
  LoopPass(std::span<const Layout> inputs, std::int64_t width)
      : size_(inputs.front().size()),
        width_(width),
        tile_(std::min(width > 0 ? choose_tile(width) : choose_tile(inputs), size_)),
        unit_(width > 0 ? blocks_of_rows(size_ / width, width).longest() * width
                        : round_up(kSmallestTask, tile_)),
        units_(ceil_div(size_, unit_)) {
    for (const Layout& input : inputs) add_input(input.collapsed());
  }

  [[nodiscard]] std::int64_t units() const { return units_; }
  [[nodiscard]] std::int64_t unit_elements() const { return std::min(unit_, size_); }

  /// A cut of the columns into strips for `threads`, of which none straddles a tile. Units are blocks of a
  /// sum, and cannot get smaller.
  [[nodiscard]] Ranges strips(std::int64_t threads) const {
    constexpr std::int64_t kStrip = 64;
    const bool is_cut =
        threads >= 4 * units() && width_ >= 4 * kStrip && width_ % kStrip == 0 && tile_ % kStrip == 0;
    return {width_, is_cut ? kStrip : width_};
  }

  /// `partial_sums` is [sums, units, width]. A body with sums runs only on `columns`, and if those are not
  /// all, on a row at a time.
  void run(const LoopBody& body, const std::byte* const* inputs, std::byte* const* outputs, Range units,
           Range columns, float* partial_sums) const {
    // The odd cache line keeps registers from falling on the same cache sets.
    const std::size_t register_bytes = round_up(tile_ * body.widest, kAlignment) + kAlignment;
    std::byte* const registers =
        thread_scratch(body.registers * register_bytes + body.values * sizeof(std::byte*));
    const auto** tiles = reinterpret_cast<const std::byte**>(registers + body.registers * register_bytes);
    const Range elements{units.begin * unit_, std::min(units.end * unit_, size_)};
    for (std::size_t sum = 0; sum < body.sums.size(); ++sum) {
      for (std::int64_t unit = units.begin; unit < units.end; ++unit)
        std::fill_n(partial_sums + (sum * units_ + unit) * width_ + columns.begin, columns.size(), 0.0F);
    }
    const bool is_strip = columns.size() < width_;
    const std::int64_t start = elements.begin + columns.begin;
    for (std::int64_t first = start; first < elements.end; first += is_strip ? width_ : tile_) {
      const std::int64_t count = is_strip ? columns.size() : std::min(tile_, elements.end - first);
      for (std::size_t index = 0; index < inputs_.size(); ++index) {
        const Input& input = inputs_[index];
        if (input.access == Access::direct) {
          tiles[body.inputs[index]] = inputs[index] + offset_of(input.layout, first) * input.element_bytes;
        } else if (input.access == Access::gathered || first == start || (is_strip && tile_ != width_)) {
          std::byte* const home = registers + index * register_bytes;
          input.gather(input.layout, inputs[index], first, count, home);
          tiles[body.inputs[index]] = home;
        }
      }
      for (const LoopBody::Step& step : body.steps) {
        if (step.instruction == nullptr) {
          const std::int64_t row = std::min(count, width_);
          add_rows(reinterpret_cast<const float*>(tiles[step.operands[0]]), count / row, row,
                   partial_sums + (step.home * units_ + first / unit_) * width_ + first % width_);
          continue;
        }
        std::array<const std::byte*, kMostOperands> operands{};
        std::ranges::transform(step.operands, operands.begin(), [&](ValueId value) { return tiles[value]; });
        std::byte* result = step.output ? outputs[*step.output] + first * step.element_bytes
                                        : registers + step.home * register_bytes;
        step.instruction(operands.data(), result, count, step.parameter);
        tiles[step.result] = result;
      }
    }
  }

 private:
  enum class Access : std::uint8_t {
    /// Every tile lies in one piece.
    direct,
    /// Every tile is the same.
    constant,
    gathered,
  };

  struct Input {
    Layout layout;
    Access access;
    Gather gather;
    std::int64_t element_bytes;
  };

  void add_input(const Layout& runs) {
    const std::int64_t width = runs.shape.back();
    Access access = Access::gathered;
    if (runs.strides.back() == 1 && (runs.rank() == 1 || width % tile_ == 0)) {
      access = Access::direct;
    } else if (runs.strides.front() == 0 && tile_ % (size_ / runs.shape.front()) == 0) {
      access = Access::constant;
    }
    const Gather function = visit_size(runs.dtype, []<class T>(T /*tag*/) -> Gather { return gather<T>; });
    inputs_.push_back({runs, access, function, static_cast<std::int64_t>(size_of(runs.dtype))});
  }

  std::int64_t size_, width_, tile_, unit_, units_;
  std::vector<Input> inputs_;
};

class FusedKernel final : public Kernel {
 public:
  explicit FusedKernel(const KernelSpec& spec)
      : body_(*spec.attributes.graph("body")), width_(body_.sums.empty() ? 0 : fused_width(spec)) {
    for (std::size_t first = 0; first < spec.inputs.size(); first += body_.inputs.size()) {
      const LoopPass& loop =
          loops_.emplace_back(std::span(spec.inputs).subspan(first, body_.inputs.size()), width_);
      first_units_.push_back(first_units_.back() + loop.units());
      unit_elements_ = std::max(unit_elements_, loop.unit_elements());
    }
    if (width_ == 0) return;
    const std::int64_t sums = std::ssize(body_.sums);
    const Layout partial_sums = Layout::dense({DType::f32, {sums, first_units_.back(), width_}});
    rest_of_sums_ =
        find_kernel("reduce_sum")
            ->bind({"reduce_sum", {{"axes", Shape{1}}}, {partial_sums}, {{DType::f32, {sums, width_}}}});
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return width_ == 0 ? 0 : partial_bytes() + sums_bytes() + rest_of_sums_->scratch_bytes();
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const Ranges parts = Ranges::of_tasks(team, first_units_.back(), unit_elements_);
    if (width_ == 0) return parts.run(team, [&](Range units) { run_units(call, units); });
    const Ranges strips = loops_.front().strips(team.width());
    team.parallel_for(parts.count() * strips.count(), [&](std::int64_t task) {
      loops_.front().run(body_, call.inputs.data(), call.outputs.data(), parts[task / strips.count()],
                         strips[task % strips.count()], reinterpret_cast<float*>(call.scratch));
    });
    const std::byte* const partial_sums = call.scratch;
    std::byte* const sums = first_units_.back() == 1 ? call.scratch : call.scratch + partial_bytes();
    if (first_units_.back() != 1)
      rest_of_sums_->run({{&partial_sums, 1}, {&sums, 1}, sums + sums_bytes(), call.context});
    for (std::size_t sum = 0; sum < body_.sums.size(); ++sum)
      std::copy_n(sums + sum * width_ * sizeof(float), width_ * sizeof(float), call.outputs[body_.sums[sum]]);
  }

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    if (input / body_.inputs.size() != output / body_.outputs) return false;
    const auto writer = std::ranges::find(body_.steps, output % body_.outputs, &LoopBody::Step::output);
    return writer->instruction != nullptr && body_.last_read[body_.inputs[input % body_.inputs.size()]] <=
                                                 static_cast<std::size_t>(writer - body_.steps.begin());
  }

 private:
  /// For a body without sums, of which there may be several loops.
  void run_units(const KernelCall& call, Range units) const {
    std::size_t loop = std::ranges::upper_bound(first_units_, units.begin) - first_units_.begin() - 1;
    for (; first_units_[loop] < units.end; ++loop) {
      const std::int64_t first = first_units_[loop];
      loops_[loop].run(
          body_, &call.inputs[loop * body_.inputs.size()], &call.outputs[loop * body_.outputs],
          {std::max(units.begin, first) - first, std::min(units.end, first_units_[loop + 1]) - first}, {0, 0},
          nullptr);
    }
  }

  [[nodiscard]] std::size_t sums_bytes() const {
    return round_up(body_.sums.size() * width_ * sizeof(float), kAlignment);
  }
  [[nodiscard]] std::size_t partial_bytes() const {
    return round_up(body_.sums.size() * first_units_.back() * width_ * sizeof(float), kAlignment);
  }

  LoopBody body_;
  std::int64_t width_;
  std::vector<LoopPass> loops_;
  /// The units of all loops are counted together. This has the first of each, and the end of the last.
  std::vector<std::int64_t> first_units_{0};
  std::int64_t unit_elements_ = 1;
  /// Adds up the partial sums, as the upper levels of the tree of `reduce_sum` would.
  KernelPtr rest_of_sums_;
};

KernelPtr bind_fused(const KernelSpec& spec) {
  KernelPtr copy = bind_transposing_copy(spec);
  return copy ? std::move(copy) : bind_kernel<FusedKernel>(spec);
}

const Registration kFused({.op = kFusedOp, .bind = bind_fused});

}  // namespace
}  // namespace shoal::detail::cpu
