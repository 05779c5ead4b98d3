// 3x3 convolutions by Winograd's minimal filtering, F(2x2, 3x3) in Lavin and Gray (2016).
//
// A tile is 2x2 pixels of the result. Its 4x4 source pixels and the weights are each mapped to 16 points,
// which meet in 16 matrix products over the channels, and those are mapped back. The maps only add and halve,
// so the error stays near that of the definition, which larger tiles would not.
//
// That saves 5 of 9 multiplications, and is chosen for a plain 3x3 window over 32 channels or more if the
// images are large enough. The choice never follows their number, so an image's bits do not depend on its
// batch. The weights may lie as PyTorch keeps them, which spares a transposed copy. A zero weight hides a
// pixel only up to rounding, and an infinite pixel can give NaN.
//
// A task maps, multiplies and maps back by itself, so that the points stay in its cache. Small tasks would
// all map the same operands, so a team that has more threads than tasks takes those three steps as passes
// over the whole op, in which each point is a product of its own. The bits are the same.

#include "backend/cpu/winograd.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/scratch.h"
#include "backend/cpu/shared_sum.h"
#include "backend/cpu/tiling.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/winograd_weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// How many tiles are mapped and multiplied at a time.
struct TileRun {
  /// The points of this many stay in the second-level cache, and repay reading the weights.
  std::int64_t most;
  /// The rows of the GEMM's micro-kernel, or in bf16 those that it packs at a time.
  std::int64_t multiple;

  static TileRun of(const WinogradOp& op) { return op.in_bf16 != nullptr ? TileRun{32, 16} : TileRun{36, 6}; }
};

float* thread_floats(std::int64_t count) {
  return reinterpret_cast<float*>(thread_scratch(count * sizeof(float)));
}

/// Maps all tiles of some images to points [tiles, channels], as tasks of a pass.
template <std::size_t kSide, Line<4> (*kMap)(const Line<kSide>&)>
struct TilePass {
  const Tiles& tiles;
  const Images& images;
  const float* data;
  Spaced points;
  Ranges runs{tiles.count(), kSmallestTask / (kPoints * images.channels())};

  void operator()(std::int64_t task) const {
    const std::int64_t channels = images.channels();
    float* const zeros = thread_floats(channels);
    std::fill_n(zeros, channels, 0.0F);
    tiles.to_points<kSide, kMap>(runs[task], images, data, zeros, channels,
                                 points.moved_by(runs[task].begin * channels));
  }
};

/// What the two kernels for the forward op and the input gradient share.
struct Correlation {
  explicit Correlation(const WinogradOp& op)
      : source{op.source, op.top, op.left},
        result{op.result},
        tiles(op.result),
        weights(op, depth(), op.result[3]),
        run(TileRun::of(op)),
        in_bf16(op.in_bf16),
        all_sources(tiles.count(), depth()),
        of_panel(depth(), kPanel),
        all_results(tiles.count(), kPanel) {}

  [[nodiscard]] std::int64_t depth() const { return source.channels(); }
  [[nodiscard]] std::int64_t panels() const { return ceil_div(result.channels(), kPanel); }
  [[nodiscard]] Range panel(std::int64_t index) const {
    return {index * kPanel, std::min((index + 1) * kPanel, result.channels())};
  }
  [[nodiscard]] std::int64_t all_points() const {
    return all_sources.size() + panels() * (of_panel.size() + all_results.size());
  }

  /// Maps a square of the weights to the points of all panels, which lie at `memory`.
  void map_weights(const KernelCall& call, Range sources, Range results, float* memory) const {
    const Spaced points = of_panel.at(memory + results.begin / kPanel * of_panel.size());
    weights.to_points(call.input<float>(1), sources, results, thread_floats(WeightReader::kScratch),
                      points.moved_by(sources.begin * kPanel + results.begin % kPanel));
  }

  /// Maps the points of a panel's tiles back to pixels. `outside` takes those beyond the edge.
  void write(const KernelCall& call, Range some_tiles, Range channels, Spaced points, float* outside) const {
    tiles.for_each_square<2>(some_tiles, result, call.output<float>(0) + channels.begin, outside,
                             [=](std::int64_t row, const auto& square) HWY_ATTR {
                               map_square<4, 2, to_result>(points.moved_by(row * kPanel), square,
                                                           channels.size());
                             });
  }

  /// A sum starts anew after every `slice` of the source's channels.
  void in_passes(const KernelCall& call, std::int64_t slice) const {
    const Team& team = call.context.team;
    const Spaced sources =
        all_sources.at(reinterpret_cast<float*>(team_scratch(all_points() * sizeof(float))));
    float* const all_weights = sources[kPoints];
    const auto results_of = [&](std::int64_t index) {
      return all_results.at(all_weights + panels() * of_panel.size() + index * all_results.size());
    };

    const TilePass<4, from_source> map_tiles{tiles, source, call.input<float>(0), sources};
    const Tiling squares{{depth(), kLineElements, kLineElements},
                         {result.channels(), kLineElements, kLineElements}};
    team.parallel_for(squares.count() + map_tiles.runs.count(), [&](std::int64_t task) {
      if (task >= squares.count()) return map_tiles(task - squares.count());
      map_weights(call, squares.rows_of(task), squares.columns_of(task), all_weights);
    });

    const Tiling cut = Tiling{Ranges::whole(tiles.count()), Ranges::whole(kPanel), run.multiple}.for_team(
        team, kPoints * panels(), depth());
    team.parallel_for(kPoints * panels() * cut.count(), [&](std::int64_t task) {
      const std::int64_t point = task / cut.count() / panels();
      const std::int64_t index = task / cut.count() % panels();
      const Range rows = cut.rows_of(task % cut.count());
      const Range columns = cut.columns_of(task % cut.count());
      const std::int64_t width = std::min(columns.end, panel(index).size()) - columns.begin;
      const float* const right = of_panel.at(all_weights + index * of_panel.size())[point] + columns.begin;
      for (std::int64_t first = 0; first < depth() && width > 0; first += slice) {
        gemm({.rows = rows.size(),
              .columns = width,
              .depth = std::min(slice, depth() - first),
              .a = {sources[point] + rows.begin * depth() + first, depth(), 1},
              .b = {right + first * kPanel, kPanel},
              .c = {results_of(index)[point] + rows.begin * kPanel + columns.begin, kPanel},
              .accumulate = first > 0,
              .in_bf16 = in_bf16});
      }
    });

    const Ranges runs = Ranges::of_tasks(team, tiles.count(), kPoints * kPanel);
    team.parallel_for(panels() * runs.count(), [&](std::int64_t task) {
      const Range rows = runs[task % runs.count()];
      const std::int64_t index = task / runs.count();
      write(call, rows, panel(index), results_of(index).moved_by(rows.begin * kPanel), thread_floats(kPanel));
    });
  }

  Images source, result;
  Tiles tiles;
  WeightReader weights;
  TileRun run;
  const Bf16Kernel* in_bf16;
  /// Those of all tiles in the source, of a panel's weights, and of all tiles in a panel of the result.
  Points all_sources, of_panel, all_results;
};

/// For many tiles. It maps all weights first, and each task maps its own tiles, whose points stay in its
/// cache.
class ManyTilesKernel final : public Kernel {
 public:
  explicit ManyTilesKernel(const WinogradOp& op)
      : op_(op), sources_(op_.run.most, op_.depth()), results_(op_.run.most, kPanel) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return op_.panels() * op_.of_panel.size() * sizeof(float);
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const Tiling tiling = Tiling{{op_.tiles.count(), op_.run.most, op_.run.multiple},
                                 Ranges::whole(op_.result.channels()),
                                 op_.run.multiple,
                                 kPanel,
                                 kPanel}
                              .for_team(team, 1, kPoints * op_.depth());
    if (takes_passes(team, tiling.count(), op_.all_points())) return op_.in_passes(call, op_.depth());
    const Ranges rows(op_.depth(), kLineElements, kLineElements);
    Ranges::of_tasks(team, op_.panels() * rows.count(), kPoints * kLineElements * kPanel)
        .run(team, [&](Range parts) {
          for (std::int64_t part = parts.begin; part < parts.end; ++part) {
            op_.map_weights(call, rows[part % rows.count()], op_.panel(part / rows.count()),
                            reinterpret_cast<float*>(call.scratch));
          }
        });
    team.parallel_for(tiling.count(), [&](std::int64_t task) {
      convolve(call, tiling.rows_of(task), tiling.columns_of(task));
    });
  }

 private:
  /// Weights' points of no more than this stay in the second-level cache, and need no prefetching.
  static constexpr std::size_t kCachedBytes = std::size_t{512} << 10;

  [[nodiscard]] Spaced panel_from(const KernelCall& call, std::int64_t channel) const {
    return op_.of_panel.at(reinterpret_cast<float*>(call.scratch) + channel / kPanel * op_.of_panel.size());
  }

  void convolve(const KernelCall& call, Range tiles, Range channels) const {
    const std::int64_t depth = op_.depth();
    float* const memory = thread_floats(sources_.size() + results_.size() + std::max(depth, kPanel));
    const Spaced sources = sources_.at(memory);
    const Spaced results = results_.at(memory + sources_.size());
    float* const outside = results[kPoints];
    const bool is_far = scratch_bytes() > kCachedBytes;
    std::fill_n(outside, depth, 0.0F);
    op_.tiles.to_points<4, from_source>(tiles, op_.source, call.input<float>(0), outside, depth, sources);
    for (std::int64_t channel = channels.begin; channel < channels.end; channel += kPanel) {
      const std::int64_t width = std::min(kPanel, channels.end - channel);
      const Spaced weights = panel_from(call, channel);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        gemm({.rows = tiles.size(),
              .columns = width,
              .depth = depth,
              .a = {sources[point], depth, 1},
              .b = {.data = weights[point], .depth = kPanel, .next = is_far ? weights[point + 1] : nullptr},
              .c = {results[point], kPanel},
              .in_bf16 = op_.in_bf16});
      }
      op_.write(call, tiles, {channel, channel + width}, results, outside);
    }
  }

  Correlation op_;
  Points sources_, results_;
};

/// For small images with many channels, whose weights' points would cost more to store and fetch than to use.
/// It maps all tiles first, and each task maps its own weights, a slice of the source's channels at a time.
class ManyWeightsKernel final : public Kernel {
 public:
  explicit ManyWeightsKernel(const WinogradOp& op) : op_(op), sources_(op_.tiles.count(), kSlice) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return slices() * sources_.size() * sizeof(float);
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const Tiling tiling = Tiling{{op_.tiles.count(), 2 * op_.run.most, op_.run.multiple},
                                 {op_.result.channels(), kPanel, kLineElements},
                                 op_.run.multiple}
                              .for_team(team, 1, kPoints * op_.depth());
    if (takes_passes(team, tiling.count(), op_.all_points())) return op_.in_passes(call, kSlice);
    const Ranges runs = Ranges::of_tasks(team, op_.tiles.count(), kPoints * kSlice);
    team.parallel_for(slices() * runs.count(), [&](std::int64_t task) {
      const Range channels = slice(task / runs.count());
      const Range tiles = runs[task % runs.count()];
      float* const zeros = thread_floats(kSlice);
      std::fill_n(zeros, kSlice, 0.0F);
      op_.tiles.to_points<4, from_source>(tiles, op_.source, call.input<float>(0) + channels.begin, zeros,
                                          channels.size(), sources_of(call, task / runs.count(), tiles));
    });
    team.parallel_for(tiling.count(), [&](std::int64_t task) {
      convolve(call, tiling.rows_of(task), tiling.columns_of(task));
    });
  }

 private:
  /// A sum starts anew with each slice, so this is part of the result.
  static constexpr std::int64_t kSlice = 64;

  [[nodiscard]] std::int64_t slices() const { return ceil_div(op_.depth(), kSlice); }
  /// Empty beyond the last.
  [[nodiscard]] Range slice(std::int64_t index) const {
    return {std::min(index * kSlice, op_.depth()), std::min((index + 1) * kSlice, op_.depth())};
  }
  [[nodiscard]] Spaced sources_of(const KernelCall& call, std::int64_t index, Range tiles) const {
    return sources_.at(reinterpret_cast<float*>(call.scratch) + index * sources_.size())
        .moved_by(tiles.begin * slice(index).size());
  }

  void convolve(const KernelCall& call, Range tiles, Range channels) const {
    const Points of_weights(kSlice, kPanel);
    const Points of_results(tiles.size(), kPanel);
    const Spaced weights =
        of_weights.at(thread_floats(of_weights.size() + of_results.size() + WeightReader::kScratch));
    const Spaced results = of_results.at(weights[kPoints]);
    float* const spare = results[kPoints];
    for (std::int64_t index = 0; index < slices(); ++index) {
      const std::int64_t depth = slice(index).size();
      const Spaced sources = sources_of(call, index, tiles);
      op_.weights.to_points(call.input<float>(1), slice(index), channels, spare, weights);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        op_.weights.prefetch(call.input<float>(1), slice(index + 1), channels, point);
        gemm({.rows = tiles.size(),
              .columns = channels.size(),
              .depth = depth,
              .a = {sources[point], depth, 1},
              .b = {weights[point], kPanel},
              .c = {results[point], kPanel},
              .accumulate = index > 0,
              .in_bf16 = op_.in_bf16});
      }
    }
    op_.write(call, tiles, channels, results, spare);
  }

  Correlation op_;
  Points sources_;
};

/// A task sums the points of a block of weights over a share of the tiles.
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const WinogradOp& op)
      : source_{op.source, op.top, op.left},
        result_{op.result},
        writer_(op),
        tiles_(op.result),
        in_bf16_(op.in_bf16),
        runs_(tiles_.count(), TileRun::of(op).most, in_bf16_ != nullptr ? TileRun::of(op).most : 1),
        blocks_{{source_.channels(), kInputsOfTask, kLineElements},
                {result_.channels(), kOutputsOfTask, kLineElements},
                kLineElements,
                2 * kLineElements},
        sum_(runs_.count(), kTaps * source_.channels() * result_.channels(),
             std::clamp<std::int64_t>(tiles_.count() / kTilesOfShare, 1, kMostShares)),
        all_sources_(tiles_.count(), source_.channels()),
        all_results_(tiles_.count(), result_.channels()),
        of_share_(source_.channels(), result_.channels()) {}

  [[nodiscard]] std::size_t scratch_bytes() const override { return sum_.scratch_bytes(); }

  void run(const KernelCall& call) const override {
    const Tiling blocks = blocks_.for_team(call.context.team, sum_.shares().count(),
                                           kPoints * runs_.longest() * sum_.shares().longest());
    if (takes_passes(call.context.team, sum_.shares().count() * blocks.count(), all_points()))
      return in_passes(call);
    sum_.run(call, blocks.count(), [&](Range share, std::int64_t block, float* sums) {
      sum_share(call, share, blocks.rows_of(block), blocks.columns_of(block), sums);
    });
  }

 private:
  /// Each share maps its points back and stores them, which this many tiles repay.
  static constexpr std::int64_t kTilesOfShare = 200;
  static constexpr std::int64_t kMostShares = 16;
  static constexpr std::int64_t kInputsOfTask = 64;
  static constexpr std::int64_t kOutputsOfTask = 128;

  void sum_share(const KernelCall& call, Range share, Range inputs, Range outputs, float* sums) const {
    const std::int64_t height = inputs.size();
    const std::int64_t width = outputs.size();
    const Points of_sources(runs_.longest(), height);
    const Points of_results(runs_.longest(), width);
    const Points of_weights(height, width);
    float* const memory = thread_floats(of_sources.size() + of_results.size() + of_weights.size() +
                                        std::max(WeightWriter::scratch_for(height), width));
    const Spaced sources = of_sources.at(memory);
    const Spaced results = of_results.at(sources[kPoints]);
    const Spaced weights = of_weights.at(results[kPoints]);
    float* const zeros = weights[kPoints];
    std::fill_n(zeros, std::max(height, width), 0.0F);
    for (std::int64_t index = share.begin; index < share.end; ++index) {
      const Range tiles = runs_[index];
      tiles_.to_points<4, from_source>(tiles, source_, call.input<float>(0) + inputs.begin, zeros, height,
                                       sources);
      tiles_.to_points<2, from_result>(tiles, result_, call.input<float>(1) + outputs.begin, zeros, width,
                                       results);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        gemm({.rows = height,
              .columns = width,
              .depth = tiles.size(),
              .a = {sources[point], 1, height},
              .b = {results[point], width},
              .c = {weights[point], width},
              .accumulate = index > share.begin,
              .in_bf16 = in_bf16_});
      }
    }
    writer_.from_points(weights, width, inputs, outputs, zeros, sums);
  }

  [[nodiscard]] std::int64_t all_points() const {
    return all_sources_.size() + all_results_.size() + sum_.shares().count() * of_share_.size();
  }

  void in_passes(const KernelCall& call) const {
    const Team& team = call.context.team;
    const std::int64_t height = source_.channels();
    const std::int64_t width = result_.channels();
    const Ranges& shares = sum_.shares();
    const Spaced sources =
        all_sources_.at(reinterpret_cast<float*>(team_scratch(all_points() * sizeof(float))));
    const Spaced results = all_results_.at(sources[kPoints]);
    const auto weights_of = [&](Range share) {
      return of_share_.at(results[kPoints] + share.begin / shares.longest() * of_share_.size());
    };

    const TilePass<4, from_source> map_sources{tiles_, source_, call.input<float>(0), sources};
    const TilePass<2, from_result> map_results{tiles_, result_, call.input<float>(1), results};
    team.parallel_for(map_sources.runs.count() + map_results.runs.count(), [&](std::int64_t task) {
      task < map_sources.runs.count() ? map_sources(task) : map_results(task - map_sources.runs.count());
    });

    const Tiling cut = Tiling{Ranges::whole(height), Ranges::whole(width), kLineElements}.for_team(
        team, kPoints * shares.count(), shares.longest() * runs_.longest());
    team.parallel_for(kPoints * shares.count() * cut.count(), [&](std::int64_t task) {
      const std::int64_t point = task / cut.count() % kPoints;
      const Range share = shares[task / cut.count() / kPoints];
      const Range inputs = cut.rows_of(task % cut.count());
      const Range outputs = cut.columns_of(task % cut.count());
      for (std::int64_t index = share.begin; index < share.end; ++index) {
        const Range tiles = runs_[index];
        gemm({.rows = inputs.size(),
              .columns = outputs.size(),
              .depth = tiles.size(),
              .a = {sources[point] + tiles.begin * height + inputs.begin, 1, height},
              .b = {results[point] + tiles.begin * width + outputs.begin, width},
              .c = {weights_of(share)[point] + inputs.begin * width + outputs.begin, width},
              .accumulate = index > share.begin,
              .in_bf16 = in_bf16_});
      }
    });

    const Tiling squares{{height, kLineElements, kLineElements}, {width, kLineElements, kLineElements}};
    sum_.run(call, squares.count(), [&](Range share, std::int64_t square, float* sums) {
      const Range inputs = squares.rows_of(square);
      const Range outputs = squares.columns_of(square);
      writer_.from_points(weights_of(share).moved_by(inputs.begin * width + outputs.begin), width, inputs,
                          outputs, thread_floats(WeightWriter::scratch_for(inputs.size())), sums);
    });
  }

  Images source_;
  Images result_;
  WeightWriter writer_;
  Tiles tiles_;
  const Bf16Kernel* in_bf16_;
  Ranges runs_;
  Tiling blocks_;
  SharedSum sum_;
  /// Those of all tiles, and of the weights' gradient over one share of them.
  Points all_sources_, all_results_, of_share_;
};

KernelPtr bind_method(const WinogradOp& op) {
  if (op.kind == ConvolutionKind::weight_gradient) return std::make_unique<WeightGradient>(op);
  if (op.has_few_tiles) return std::make_unique<ManyWeightsKernel>(op);
  return std::make_unique<ManyTilesKernel>(op);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(bind_method);

KernelPtr WinogradOp::bind() const { return HWY_DYNAMIC_DISPATCH(bind_method)(*this); }

std::optional<WinogradOp> WinogradOp::if_it_pays(ConvolutionKind kind, const Window& window, const Shape& x,
                                                 const Shape& y) {
  // Channels repay mapping the pixels, and tiles the weights. Small images waste their tiles at the edges.
  constexpr std::int64_t kFewestChannels = 32;
  constexpr std::int64_t kChannelsForFewTiles = 128;
  constexpr std::int64_t kFewestTiles = 48;
  constexpr std::int64_t kShortestSide = 4;
  constexpr std::int64_t kUsualImages = 8;
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  const std::int64_t channels = std::min(x[3], y[3]);
  if (!is_plain(window.y) || !is_plain(window.x) || y[0] == 0 || channels < kFewestChannels ||
      std::min({x[1], x[2], y[1], y[2]}) < kShortestSide)
    return std::nullopt;
  // The weights' gradient is a sum over the batch anyway, so it may count the tiles of all images.
  const bool of_weights = kind == ConvolutionKind::weight_gradient;
  const std::int64_t tiles = (of_weights ? y[0] : kUsualImages) * ceil_div(y[1], 2) * ceil_div(y[2], 2);
  const bool has_few_tiles = tiles < std::max(kFewestTiles, of_weights ? channels / 8 : channels / 2);
  if (has_few_tiles && (of_weights || channels < kChannelsForFewTiles)) return std::nullopt;
  const std::int64_t top = window.y.padding_before;
  const std::int64_t left = window.x.padding_before;
  if (kind == ConvolutionKind::input_gradient)
    return WinogradOp{kind, y, x, top - 2, left - 2, has_few_tiles};
  return WinogradOp{kind, x, y, -top, -left, has_few_tiles};
}

}  // namespace shoal::detail::cpu
#endif
