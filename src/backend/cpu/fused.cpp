// The fused loop: its steps run one after another on a tile that stays in the L1 cache, so that memory is
// passed over once and there is no code to generate. Consecutive ops of f32 are one step; see chain.h.
//
// A loop can also sum the columns of its values, and one kernel can run the loops of many arrays.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "backend/cpu/loop_body.h"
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

  [[nodiscard]] bool is_long() const { return size_ > 4 * kTile; }

  [[nodiscard]] LoopBody::Source source_of(std::size_t input) const {
    const Input& found = inputs_[input];
    if (found.access == Access::word) return LoopBody::Source::scalar;
    const bool streams = found.access <= Access::direct && found.layout.strides.front() != 0 && is_long();
    return streams ? LoopBody::Source::stream : LoopBody::Source::other;
  }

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
    std::byte** const tiles = lay_out_tiles(body, inputs);
    const Range elements{units.begin * unit_, std::min(units.end * unit_, size_)};
    for (std::size_t sum = 0; sum < body.sums.size(); ++sum) {
      for (std::int64_t unit = units.begin; unit < units.end; ++unit)
        std::fill_n(partial_sums + (sum * units_ + unit) * width_ + columns.begin, columns.size(), 0.0F);
    }
    const bool is_strip = columns.size() < width_;
    const std::int64_t start = elements.begin + columns.begin;
    for (std::int64_t first = start; first < elements.end; first += is_strip ? width_ : tile_) {
      const std::int64_t count = is_strip ? columns.size() : std::min(tile_, elements.end - first);
      fetch(inputs, first, count, first == start || (is_strip && tile_ != width_), body, tiles);
      for (std::size_t output = 0; output < body.outputs; ++output)
        tiles[body.inputs + output] = outputs[output] + first * body.element_bytes[output];
      for (const LoopBody::Step& step : body.steps) {
        if (step.kind == LoopBody::Step::Kind::chain) {
          body.kit.run(&body.links[step.place], tiles, count);
        } else if (step.kind == LoopBody::Step::Kind::sum) {
          const std::int64_t row = std::min(count, width_);
          add_rows(reinterpret_cast<const float*>(tiles[step.operands[0]]), count / row, row,
                   partial_sums + (step.place * units_ + first / unit_) * width_ + first % width_);
        } else {
          std::array<const std::byte*, kMostOperands> operands{};
          std::ranges::transform(step.operands, operands.begin(),
                                 [&](std::uint32_t slot) { return tiles[slot]; });
          step.instruction(operands.data(), tiles[step.place], count);
        }
      }
    }
  }

 private:
  enum class Access : std::uint8_t {
    /// All elements lie in order.
    dense,
    /// Every tile lies in one piece.
    direct,
    /// One f32, or another value of its size, stands for all elements.
    word,
    /// Every tile is the same.
    constant,
    gathered,
  };

  struct Input {
    Access access;
    std::int32_t element_bytes;
    Gather gather;
    Layout layout;
  };

  void add_input(const Layout& runs) {
    const std::int64_t width = runs.shape.back();
    const auto element_bytes = static_cast<std::int32_t>(size_of(runs.dtype));
    Access access = Access::gathered;
    if (runs.strides.back() == 1 && (runs.rank() == 1 || width % tile_ == 0)) {
      access = runs.rank() == 1 ? Access::dense : Access::direct;
    } else if (runs.strides.front() == 0 && tile_ % (size_ / runs.shape.front()) == 0) {
      access = runs.rank() == 1 && element_bytes == sizeof(float) ? Access::word : Access::constant;
    }
    const Gather function = visit_size(runs.dtype, []<class T>(T /*tag*/) -> Gather { return gather<T>; });
    inputs_.push_back({access, element_bytes, function, runs});
  }

  /// The table of tiles, in which the inputs and temporaries point to memory of this thread.
  std::byte** lay_out_tiles(const LoopBody& body, const std::byte* const* inputs) const {
    // The odd cache line keeps tiles from falling on the same cache sets.
    const std::size_t tile_bytes = round_up(tile_ * body.widest, kAlignment) + kAlignment;
    const std::size_t table_bytes = round_up(body.slots() * sizeof(std::byte*), kAlignment);
    std::byte* const memory = thread_scratch(table_bytes + (body.inputs + body.temporaries) * tile_bytes);
    auto** const tiles = reinterpret_cast<std::byte**>(memory);
    std::byte* next = memory + table_bytes;
    for (std::size_t slot = body.inputs + body.outputs; slot < body.slots(); ++slot, next += tile_bytes)
      tiles[slot] = next;
    for (std::size_t slot = 0; slot < body.inputs; ++slot) {
      // Scalars and biases each lie elsewhere, and their misses should overlap.
      __builtin_prefetch(inputs[slot]);
      tiles[slot] = next;
      if (inputs_[slot].access > Access::direct) next += tile_bytes;
    }
    return tiles;
  }

  /// Finds or makes the inputs' tiles. Those that are the same for every tile are made only `anew`.
  void fetch(const std::byte* const* inputs, std::int64_t first, std::int64_t count, bool anew,
             const LoopBody& body, std::byte** tiles) const {
    for (std::size_t slot = 0; slot < body.inputs; ++slot) {
      const Input& input = inputs_[slot];
      if (input.access <= Access::direct) {
        const std::int64_t offset = input.access == Access::dense ? first : offset_of(input.layout, first);
        tiles[slot] = const_cast<std::byte*>(inputs[slot]) + offset * input.element_bytes;
      } else if (input.access == Access::word && anew) {
        fill_words(tiles[slot], body.needs_one_block[slot] ? std::min(count, body.kit.block_elements) : count,
                   inputs[slot]);
      } else if (input.access == Access::gathered || anew) {
        input.gather(input.layout, inputs[slot], first, count, tiles[slot]);
      }
    }
  }

  std::int64_t size_, width_, tile_, unit_, units_;
  std::vector<Input> inputs_;
};

std::vector<LoopPass> loops_of(const KernelSpec& spec, std::int64_t width) {
  const std::size_t inputs = spec.attributes.graph("body")->inputs().size();
  std::vector<LoopPass> loops;
  for (std::size_t first = 0; first < spec.inputs.size(); first += inputs)
    loops.emplace_back(std::span(spec.inputs).subspan(first, inputs), width);
  return loops;
}

/// The one body of all `loops`.
LoopBody body_for(const Graph& graph, std::span<const LoopPass> loops) {
  using Source = LoopBody::Source;
  std::vector<Source> sources;
  for (std::size_t input = 0; input < graph.inputs().size(); ++input) {
    const auto loops_with = [&](Source source) {
      return std::ranges::count(loops, source, [&](const LoopPass& loop) { return loop.source_of(input); });
    };
    sources.push_back(loops_with(Source::scalar) == std::ssize(loops) ? Source::scalar
                      : loops_with(Source::stream) > 0                ? Source::stream
                                                                      : Source::other);
  }
  return {graph, sources, std::ranges::any_of(loops, &LoopPass::is_long)};
}

std::int64_t width_of_sums(const KernelSpec& spec) {
  const Graph& body = *spec.attributes.graph("body");
  const auto is_kept_sum = [&](const Node& node) {
    return node.op == "reduce_sum" && std::ranges::count(body.outputs(), node.outputs[0]) > 0;
  };
  return std::ranges::any_of(body.nodes(), is_kept_sum) ? fused_width(spec) : 0;
}

/// The sum of dense f32 along the last axis but one.
KernelPtr bind_sum(const Shape& shape) {
  Shape result = shape;
  result.erase(result.end() - 2);
  return find_kernel("reduce_sum")
      ->bind({"reduce_sum",
              {{"axes", Shape{std::ssize(shape) - 2}}},
              {Layout::dense({DType::f32, shape})},
              {{DType::f32, result}}});
}

class FusedKernel final : public Kernel {
 public:
  explicit FusedKernel(const KernelSpec& spec)
      : width_(width_of_sums(spec)),
        loops_(loops_of(spec, width_)),
        body_(body_for(*spec.attributes.graph("body"), loops_)) {
    for (const LoopPass& loop : loops_) {
      first_units_.push_back(first_units_.back() + loop.units());
      unit_elements_ = std::max(unit_elements_, loop.unit_elements());
    }
    if (width_ > 0) rest_of_sums_ = bind_sum({std::ssize(body_.sums), first_units_.back(), width_});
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
    return input / body_.inputs == output / body_.outputs &&
           body_.can_overwrite(input % body_.inputs, output % body_.outputs);
  }

 private:
  /// For a body without sums, of which there may be several loops.
  void run_units(const KernelCall& call, Range units) const {
    std::size_t loop = std::ranges::upper_bound(first_units_, units.begin) - first_units_.begin() - 1;
    for (; first_units_[loop] < units.end; ++loop) {
      const std::int64_t first = first_units_[loop];
      loops_[loop].run(
          body_, &call.inputs[loop * body_.inputs], &call.outputs[loop * body_.outputs],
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

  std::int64_t width_;
  std::vector<LoopPass> loops_;
  LoopBody body_;
  /// The units of all loops are counted together. This has the first of each, and the end of the last.
  std::vector<std::int64_t> first_units_{0};
  std::int64_t unit_elements_ = 1;
  /// Adds up the partial sums, as the upper levels of the tree of `reduce_sum` would.
  KernelPtr rest_of_sums_;
};

/// Whether the loop only sums the columns of a dense input, which needs no tiles.
bool is_lone_sum(const KernelSpec& spec) {
  return spec.attributes.graph("body")->nodes().size() == 1 && spec.inputs.size() == 1 &&
         spec.outputs.size() == 1 && spec.inputs[0].is_dense() && width_of_sums(spec) > 0;
}

KernelPtr bind_fused(const KernelSpec& spec) {
  if (is_lone_sum(spec)) return bind_sum({spec.inputs[0].size() / fused_width(spec), fused_width(spec)});
  KernelPtr copy = bind_transposing_copy(spec);
  return copy ? std::move(copy) : bind_kernel<FusedKernel>(spec);
}

const Registration kFused({.op = kFusedOp, .bind = bind_fused});

}  // namespace
}  // namespace shoal::detail::cpu
