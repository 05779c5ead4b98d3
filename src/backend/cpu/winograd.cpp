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
#include "backend/cpu/shared_sum.h"
#include "backend/cpu/tiling.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/transpose-inl.h"
#include "backend/cpu/winograd_maps-inl.h"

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

/// The weights' points lie in panels of this many of the result's channels, which the GEMM need not pack.
constexpr std::int64_t kPanel = 64;

float* thread_floats(std::int64_t count) {
  return reinterpret_cast<float*>(thread_scratch(count * sizeof(float)));
}

/// The weights as the forward op reads them, or as the input gradient does: that takes the taps backwards,
/// and swaps the two channel axes.
class WeightReader {
 public:
  /// The floats of scratch memory that `to_points` needs.
  static constexpr std::int64_t kScratch = 2 * kTaps * kLineElements * kPanel;

  WeightReader(const WinogradOp& op, std::int64_t sources, std::int64_t results)
      : backward_(op.kind == ConvolutionKind::input_gradient),
        oihw_(op.oihw),
        inputs_(backward_ ? results : sources),
        outputs_(backward_ ? sources : results) {}

  /// Maps the weights between some channels of the source and at most a panel of the result's.
  void to_points(const float* weights, Range sources, Range results, float* scratch, Spaced points) const {
    for (std::int64_t first = sources.begin; first < sources.end; first += kLineElements) {
      const Range rows{first, std::min(first + kLineElements, sources.end)};
      Block block =
          backward_ ? block_of(weights, results, rows, scratch) : block_of(weights, rows, results, scratch);
      if (backward_) block = swapped(block, results.size(), rows.size(), scratch + kScratch / 2);
      for (std::int64_t row = 0; row < rows.size(); ++row) {
        map_square<3, 4, from_weights>(block.taps.moved_by(row * block.row_stride),
                                       points.moved_by((first - sources.begin + row) * kPanel),
                                       results.size());
      }
    }
  }

  /// Asks the memory for one of `kPoints` parts of what `to_points` would read.
  HWY_INLINE void prefetch(const float* weights, Range sources, Range results, std::int64_t part) const {
    const Range inputs = backward_ ? results : sources;
    const Range outputs = backward_ ? sources : results;
    const std::int64_t runs = oihw_ ? outputs.size() : kTaps * inputs.size();
    const std::int64_t length = oihw_ ? kTaps * inputs.size() : outputs.size();
    for (std::int64_t run = runs * part / kPoints; run < runs * (part + 1) / kPoints; ++run) {
      const float* const start =
          weights + (oihw_ ? ((outputs.begin + run) * inputs_ + inputs.begin) * kTaps
                           : (run % kTaps * inputs_ + inputs.begin + run / kTaps) * outputs_ + outputs.begin);
      for (std::int64_t j = 0; j < length; j += kLineElements) __builtin_prefetch(start + j);
    }
  }

 private:
  /// A matrix with contiguous rows for each tap.
  struct Block {
    SpacedOf<const float> taps;
    std::int64_t row_stride;
  };

  /// Matrices [inputs, outputs], where they lie or else in `scratch`.
  [[nodiscard]] Block block_of(const float* weights, Range inputs, Range outputs, float* scratch) const {
    if (!oihw_) return {{weights + inputs.begin * outputs_ + outputs.begin, inputs_ * outputs_}, outputs_};
    const std::int64_t width = round_up(outputs.size(), kLineElements);
    transpose_block(weights + (outputs.begin * inputs_ + inputs.begin) * kTaps, Axis(inputs_ * kTaps),
                    outputs.size(), inputs.size() * kTaps, scratch, Axis(width));
    return {{scratch, width}, kTaps * width};
  }

  /// The transposes of the block's matrices, from the last tap to the first.
  static Block swapped(const Block& block, std::int64_t rows, std::int64_t columns, float* scratch) {
    const Spaced taps{scratch, kLineElements * kPanel};
    for (std::int64_t tap = 0; tap < kTaps; ++tap)
      transpose_block(block.taps[kTaps - 1 - tap], Axis(block.row_stride), rows, columns, taps[tap],
                      Axis(kPanel));
    return {{taps.first, taps.stride}, kPanel};
  }

  bool backward_, oihw_;
  std::int64_t inputs_, outputs_;
};

/// What the two kernels for the forward op and the input gradient share.
struct Correlation {
  explicit Correlation(const WinogradOp& op)
      : source{op.source, op.top, op.left},
        result{op.result},
        tiles(op.result),
        weights(op, depth(), op.result[3]),
        run(TileRun::of(op)),
        in_bf16(op.in_bf16) {}

  [[nodiscard]] std::int64_t depth() const { return source.channels(); }

  /// Maps the points of a panel's tiles back to pixels. `outside` takes those beyond the edge.
  void write(const KernelCall& call, Range some_tiles, Range channels, Spaced points, float* outside) const {
    tiles.for_each_square<2>(some_tiles, result, call.output<float>(0) + channels.begin, outside,
                             [=](std::int64_t row, const auto& square) HWY_ATTR {
                               map_square<4, 2, to_result>(points.moved_by(row * kPanel), square,
                                                           channels.size());
                             });
  }

  Images source, result;
  Tiles tiles;
  WeightReader weights;
  TileRun run;
  const Bf16Kernel* in_bf16;
};

/// For many tiles. It maps all weights first, and each task maps its own tiles, whose points stay in its
/// cache.
class ManyTilesKernel final : public Kernel {
 public:
  explicit ManyTilesKernel(const WinogradOp& op)
      : op_(op),
        weights_(op_.depth(), kPanel),
        sources_(op_.run.most, op_.depth()),
        results_(op_.run.most, kPanel) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return panels() * weights_.size() * sizeof(float);
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const std::int64_t squares = ceil_div(op_.depth(), kLineElements);
    Ranges::of_tasks(team, panels() * squares, kPoints * kLineElements * kPanel).run(team, [&](Range parts) {
      for (std::int64_t part = parts.begin; part < parts.end; ++part) {
        const std::int64_t row = part % squares * kLineElements;
        const std::int64_t channel = part / squares * kPanel;
        op_.weights.to_points(call.input<float>(1), {row, std::min(row + kLineElements, op_.depth())},
                              {channel, std::min(channel + kPanel, op_.result.channels())},
                              thread_floats(WeightReader::kScratch),
                              panel_from(call, channel).moved_by(row * kPanel));
      }
    });
    const Tiling tiling = Tiling{{op_.tiles.count(), op_.run.most, op_.run.multiple},
                                 Ranges::whole(op_.result.channels()),
                                 op_.run.multiple,
                                 kPanel,
                                 kPanel}
                              .for_team(team, 1, kPoints * op_.depth());
    team.parallel_for(tiling.count(), [&](std::int64_t task) {
      convolve(call, tiling.rows_of(task), tiling.columns_of(task));
    });
  }

 private:
  [[nodiscard]] std::int64_t panels() const { return ceil_div(op_.result.channels(), kPanel); }
  [[nodiscard]] Spaced panel_from(const KernelCall& call, std::int64_t channel) const {
    return weights_.at(reinterpret_cast<float*>(call.scratch) + channel / kPanel * weights_.size());
  }

  void convolve(const KernelCall& call, Range tiles, Range channels) const {
    const std::int64_t depth = op_.depth();
    float* const memory = thread_floats(sources_.size() + results_.size() + std::max(depth, kPanel));
    const Spaced sources = sources_.at(memory);
    const Spaced results = results_.at(memory + sources_.size());
    float* const outside = results[kPoints];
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
              .b = {weights[point], kPanel},
              .c = {results[point], kPanel},
              .in_bf16 = op_.in_bf16});
      }
      op_.write(call, tiles, {channel, channel + width}, results, outside);
    }
  }

  Correlation op_;
  Points weights_, sources_, results_;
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
    const Ranges runs = Ranges::of_tasks(team, op_.tiles.count(), kPoints * kSlice);
    team.parallel_for(slices() * runs.count(), [&](std::int64_t task) {
      const Range channels = slice(task / runs.count());
      const Range tiles = runs[task % runs.count()];
      float* const zeros = thread_floats(kSlice);
      std::fill_n(zeros, kSlice, 0.0F);
      op_.tiles.to_points<4, from_source>(tiles, op_.source, call.input<float>(0) + channels.begin, zeros,
                                          channels.size(), sources_of(call, task / runs.count(), tiles));
    });
    const Tiling tiling = Tiling{{op_.tiles.count(), 2 * op_.run.most, op_.run.multiple},
                                 {op_.result.channels(), kPanel, kLineElements},
                                 op_.run.multiple}
                              .for_team(team, 1, kPoints * op_.depth());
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
        oihw_(op.oihw),
        tiles_(op.result),
        in_bf16_(op.in_bf16),
        runs_(tiles_.count(), TileRun::of(op).most, in_bf16_ != nullptr ? TileRun::of(op).most : 1),
        blocks_{{source_.channels(), kInputsOfTask, kLineElements},
                {result_.channels(), kOutputsOfTask, kLineElements},
                kLineElements,
                2 * kLineElements},
        sum_(runs_.count(), kTaps * source_.channels() * result_.channels()) {}

  [[nodiscard]] std::size_t scratch_bytes() const override { return sum_.scratch_bytes(); }

  void run(const KernelCall& call) const override {
    const Tiling blocks = blocks_.for_team(call.context.team, sum_.shares().count(),
                                           kPoints * runs_.longest() * sum_.shares().longest());
    sum_.run(call, blocks.count(), [&](Range share, std::int64_t block, float* sums) {
      sum_share(call, share, blocks.rows_of(block), blocks.columns_of(block), sums);
    });
  }

 private:
  static constexpr std::int64_t kInputsOfTask = 64;
  static constexpr std::int64_t kOutputsOfTask = 128;

  void sum_share(const KernelCall& call, Range share, Range inputs, Range outputs, float* sums) const {
    const std::int64_t height = inputs.size();
    const std::int64_t width = outputs.size();
    const Points of_sources(runs_.longest(), height);
    const Points of_results(runs_.longest(), width);
    const Points of_weights(height, width);
    float* const memory = thread_floats(of_sources.size() + of_results.size() + of_weights.size() +
                                        std::max(kTaps * kLineElements * height, width));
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
    if (oihw_) return write_oihw(weights, inputs, outputs, zeros, sums);
    write(weights, inputs, outputs, sums);
  }

  void write(Spaced points, Range inputs, Range outputs, float* sums) const {
    const Spaced taps{sums + outputs.begin, source_.channels() * result_.channels()};
    for (std::int64_t row = 0; row < inputs.size(); ++row) {
      map_square<4, 3, to_weights>(points.moved_by(row * outputs.size()),
                                   taps.moved_by((inputs.begin + row) * result_.channels()), outputs.size());
    }
  }

  /// It transposes a `strip` [inputs, taps, a line of outputs] at a time.
  void write_oihw(Spaced points, Range inputs, Range outputs, float* strip, float* sums) const {
    const std::int64_t filter = source_.channels() * kTaps;
    for (std::int64_t first = 0; first < outputs.size(); first += kLineElements) {
      const std::int64_t width = std::min(kLineElements, outputs.size() - first);
      for (std::int64_t row = 0; row < inputs.size(); ++row) {
        map_square<4, 3, to_weights>(points.moved_by(row * outputs.size() + first),
                                     Spaced{strip + row * kTaps * kLineElements, kLineElements}, width);
      }
      transpose_block(strip, Axis(kLineElements), inputs.size() * kTaps, width,
                      sums + (outputs.begin + first) * filter + inputs.begin * kTaps, Axis(filter));
    }
  }

  Images source_;
  Images result_;
  bool oihw_;
  Tiles tiles_;
  const Bf16Kernel* in_bf16_;
  Ranges runs_;
  Tiling blocks_;
  SharedSum sum_;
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
