// Between the weights of a 3x3 convolution, in either order of their axes, and Winograd's points.

#if defined(SHOAL_CPU_WINOGRAD_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_WINOGRAD_WEIGHTS_INL_H
#undef SHOAL_CPU_WINOGRAD_WEIGHTS_INL_H
#else
#define SHOAL_CPU_WINOGRAD_WEIGHTS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "backend/cpu/transpose-inl.h"
#include "backend/cpu/winograd.h"
#include "backend/cpu/winograd_maps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

/// The weights' points lie in panels of this many of the result's channels, which the GEMM need not pack.
inline constexpr std::int64_t kPanel = 64;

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

/// The way back, for the gradient of the weights.
class WeightWriter {
 public:
  explicit WeightWriter(const WinogradOp& op)
      : oihw_(op.oihw), inputs_(op.source[3]), outputs_(op.result[3]) {}

  /// The floats of scratch memory that `from_points` needs for this many inputs.
  static std::int64_t scratch_for(std::int64_t inputs) { return kTaps * kLineElements * inputs; }

  /// Maps a block of points [inputs, outputs], whose rows are `stride` apart, to its part of `weights`.
  void from_points(Spaced points, std::int64_t stride, Range inputs, Range outputs, float* scratch,
                   float* weights) const {
    if (oihw_) return to_oihw(points, stride, inputs, outputs, scratch, weights);
    const Spaced taps{weights + outputs.begin, inputs_ * outputs_};
    for (std::int64_t row = 0; row < inputs.size(); ++row) {
      map_square<4, 3, to_weights>(points.moved_by(row * stride),
                                   taps.moved_by((inputs.begin + row) * outputs_), outputs.size());
    }
  }

 private:
  /// It transposes a `strip` [inputs, taps, a line of outputs] at a time.
  void to_oihw(Spaced points, std::int64_t stride, Range inputs, Range outputs, float* strip,
               float* weights) const {
    const std::int64_t filter = inputs_ * kTaps;
    for (std::int64_t first = 0; first < outputs.size(); first += kLineElements) {
      const std::int64_t width = std::min(kLineElements, outputs.size() - first);
      for (std::int64_t row = 0; row < inputs.size(); ++row) {
        map_square<4, 3, to_weights>(points.moved_by(row * stride + first),
                                     Spaced{strip + row * kTaps * kLineElements, kLineElements}, width);
      }
      transpose_block(strip, Axis(kLineElements), inputs.size() * kTaps, width,
                      weights + (outputs.begin + first) * filter + inputs.begin * kTaps, Axis(filter));
    }
  }

  bool oihw_;
  std::int64_t inputs_, outputs_;
};

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
