// Convolution and its two gradients, as GEMMs. A padded patch is copied into the cache, and its windows are
// read there through tables of offsets, so nothing is reordered and no matrix of windows is built.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "backend/cpu/gemm.h"
#include "backend/cpu/patches.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/shared_sum.h"
#include "backend/cpu/tiling.h"
#include "backend/cpu/window.h"
#include "backend/cpu/winograd.h"
#include "base/fail.h"

namespace shoal::detail::cpu {
namespace {

using Offsets = std::vector<std::int64_t>;

/// Rounding is asked for to gain speed, so a convolution stays in f32 where it would lose some. Short runs of
/// terms take longer to round than to multiply. A run is the channels of a pixel, or a row of the window
/// where windows do not overlap, as in a transformer's patches.
bool runs_in_bf16(const Attributes& attributes, const Shape& weights) {
  constexpr std::int64_t kChannelsOfRun = 32;
  constexpr std::int64_t kTermsOfVector = 16;
  const std::int64_t groups = attributes.integer("groups");
  const std::int64_t row = weights[1] * weights[2];
  const bool has_patches = groups == 1 && attributes.integers("stride")[1] == weights[1] && weights[1] > 1 &&
                           row >= kChannelsOfRun && row % kTermsOfVector == 0;
  return attributes.find("operands") != nullptr && (weights[2] % kChannelsOfRun == 0 || has_patches) &&
         weights[3] / groups % kChannelsOfRun == 0 && has_bf16_products();
}

struct Geometry {
  Window window;
  std::int64_t images;
  std::int64_t inputs;
  std::int64_t outputs;
  /// Whether every channel is a group. Those are computed as one group with a channel in each lane.
  bool depthwise;
  std::int64_t groups;
  /// The channels of a group that one element of the forward result sums over.
  std::int64_t input_depth;
  /// Null in f32.
  const Bf16Kernel* in_bf16;

  /// From the shapes of the forward op.
  Geometry(const Attributes& attributes, const Shape& x, const Shape& weights, const Shape& y)
      : window(Window::of(attributes, x, y, weights)),
        images(x[0]),
        inputs(x[3]),
        outputs(y[3]),
        depthwise(weights[2] == 1 && inputs == outputs && inputs > 1),
        groups(depthwise ? 1 : attributes.integer("groups")),
        input_depth(weights[2]),
        in_bf16(runs_in_bf16(attributes, weights) ? &best_bf16_kernel() : nullptr) {}

  [[nodiscard]] std::int64_t group_inputs() const { return inputs / groups; }
  [[nodiscard]] std::int64_t group_outputs() const { return outputs / groups; }
  [[nodiscard]] std::int64_t tap_size() const { return input_depth * outputs; }
};

/// Step i of a walk meets the weights of tap `index` with the source at i * stride + shift.
struct Tap {
  std::int64_t index;
  std::int64_t shift;
};

/// How one axis of a result is computed. With n phases, step i of phase p yields position i * n + p.
struct AxisPlan {
  Walk walk;
  std::int64_t result_extent;
  std::vector<std::vector<Tap>> phases;

  [[nodiscard]] std::int64_t period() const { return std::ssize(phases); }
  [[nodiscard]] std::int64_t steps_of(std::int64_t phase) const {
    return ceil_div(result_extent - phase, period());
  }
};

AxisPlan plan_forward(const WindowAxis& axis) {
  std::vector<Tap> taps(axis.taps);
  for (std::int64_t tap = 0; tap < axis.taps; ++tap) taps[tap] = {tap, axis.source(0, tap)};
  const Walk walk{.extent = axis.input,
                  .steps = axis.output,
                  .stride = axis.stride,
                  .first = axis.source(0, 0),
                  .last = axis.source(0, std::max<std::int64_t>(axis.taps - 1, 0))};
  return {walk, axis.output, {taps}};
}

/// With a stride, an input position meets only some of the taps. Positions that meet the same ones form a
/// phase, so no work is spent on zeros between the elements of the gradient.
AxisPlan plan_backward(const WindowAxis& axis) {
  AxisPlan plan{.walk = {.extent = axis.output,
                         .steps = ceil_div(axis.input, axis.stride),
                         .stride = 1,
                         .first = 0,
                         .last = 0},
                .result_extent = axis.input,
                .phases = std::vector<std::vector<Tap>>(std::min(axis.stride, axis.input))};
  for (std::int64_t phase = 0; phase < plan.period(); ++phase) {
    for (std::int64_t tap = 0; tap < axis.taps; ++tap) {
      const std::int64_t distance = phase - axis.source(0, tap);
      if (distance % axis.stride != 0) continue;
      const std::int64_t shift = distance / axis.stride;
      plan.phases[phase].push_back({tap, shift});
      plan.walk.first = std::min(plan.walk.first, shift);
      plan.walk.last = std::max(plan.walk.last, shift);
    }
  }
  return plan;
}

/// What tells the forward op from the input gradient, which is a convolution of the output's gradient with
/// the weights' two channel axes swapped.
struct Direction {
  AxisPlan y;
  AxisPlan x;
  std::int64_t source_channels;
  std::int64_t result_channels;
  /// The source channels that one element of the result sums over.
  std::int64_t depth;
  std::int64_t weight_stride_by_source;
  std::int64_t weight_stride_by_result;
};

Direction forward(const Geometry& geometry) {
  return {.y = plan_forward(geometry.window.y),
          .x = plan_forward(geometry.window.x),
          .source_channels = geometry.inputs,
          .result_channels = geometry.outputs,
          .depth = geometry.input_depth,
          .weight_stride_by_source = geometry.outputs,
          .weight_stride_by_result = 1};
}

Direction backward(const Geometry& geometry) {
  return {.y = plan_backward(geometry.window.y),
          .x = plan_backward(geometry.window.x),
          .source_channels = geometry.outputs,
          .result_channels = geometry.inputs,
          .depth = geometry.depthwise ? 1 : geometry.group_outputs(),
          .weight_stride_by_source = 1,
          .weight_stride_by_result = geometry.depthwise ? 1 : geometry.outputs};
}

/// The tables of one vertical and one horizontal phase.
struct Phase {
  std::int64_t rows;
  std::int64_t columns;
  /// For each step of a patch, where its window lies in the staged patch and where its result goes.
  Offsets windows;
  Offsets results;
  /// For each term of a sum, where it lies in the window and where its weights lie.
  Offsets terms;
  Offsets weights;
  /// 0 unless `weights` are the multiples of this.
  std::int64_t weight_stride = 0;

  Phase(const Geometry& geometry, const Direction& direction, const Patches& patches, std::int64_t y_phase,
        std::int64_t x_phase)
      : rows(direction.y.steps_of(y_phase)), columns(direction.x.steps_of(x_phase)) {
    patches.for_each_step(rows, columns, [&](std::int64_t image, std::int64_t y, std::int64_t x) {
      const std::int64_t row = image * direction.y.result_extent + y * direction.y.period() + y_phase;
      const std::int64_t pixel = row * direction.x.result_extent + x * direction.x.period() + x_phase;
      windows.push_back(patches.window_offset(image, y, x));
      results.push_back(pixel * direction.result_channels);
    });
    for (const Tap& y : direction.y.phases[y_phase]) {
      for (const Tap& x : direction.x.phases[x_phase]) {
        const std::int64_t tap = y.index * geometry.window.x.taps + x.index;
        for (std::int64_t channel = 0; channel < direction.depth; ++channel) {
          terms.push_back(patches.tap_offset(y.shift, x.shift) + channel);
          weights.push_back(tap * geometry.tap_size() + channel * direction.weight_stride_by_source);
        }
      }
    }
    const auto is_uneven = [&](std::int64_t one, std::int64_t next) { return next - one != weights[1]; };
    if (weights.size() > 1 && weights[0] == 0 &&
        std::ranges::adjacent_find(weights, is_uneven) == weights.end())
      weight_stride = weights[1];
  }

  /// The GEMM can prefetch weights that are evenly spaced, and needs no copy of them.
  [[nodiscard]] Axis weight_axis() const {
    return weight_stride != 0 ? Axis(weight_stride) : Axis(weights.data());
  }

  [[nodiscard]] std::int64_t steps_in(const Patches::Patch& patch) const {
    return patch.images.size() * (std::min(patch.band.end, rows) - patch.band.begin) * columns;
  }
};

/// Where a patch's part of the result starts.
std::int64_t start_of(const Patches::Patch& patch, const Direction& direction) {
  const std::int64_t row =
      patch.images.begin * direction.y.result_extent + patch.band.begin * direction.y.period();
  return row * direction.x.result_extent * direction.result_channels;
}

/// result[steps, channels] = windows[steps, terms] x weights[terms, channels], patch by patch.
class Convolution final : public Kernel {
 public:
  Convolution(const Geometry& geometry, Direction (*direction_of)(const Geometry&))
      : geometry_(geometry),
        direction_(direction_of(geometry)),
        patches_(geometry.images, direction_.y.walk, direction_.x.walk, direction_.source_channels) {
    for (std::int64_t y = 0; y < direction_.y.period(); ++y) {
      for (std::int64_t x = 0; x < direction_.x.period(); ++x)
        phases_.emplace_back(geometry, direction_, patches_, y, x);
    }
  }

  void run(const KernelCall& call) const override {
    const std::int64_t results = direction_.result_channels / geometry_.groups;
    const std::int64_t terms = geometry_.window.y.taps * geometry_.window.x.taps * direction_.depth;
    const Team& team = call.context.team;
    const Tiling tiling = Tiling{Ranges::whole(patches_.most_steps()), Ranges::whole(results)}.for_team(
        team, patches_.count(), terms * geometry_.groups);
    const std::int64_t tiles = patches_.count() * tiling.count();
    const Ranges phases(std::ssize(phases_), 2 * tiles < team.width() ? 1 : std::ssize(phases_));
    const Patches::Staging staging(patches_, call.input<float>(0), team);
    team.parallel_for(tiles * phases.count(), [&](std::int64_t task) {
      const std::int64_t tile = task % tiling.count();
      const std::int64_t index = task % tiles / tiling.count();
      const Patches::Patch part =
          Patches::part_of(patches_[index], tile / tiling.columns.count(), tiling.rows.count());
      if (part.band.size() > 0)
        convolve(call, part, staging.of(index, part), tiling.columns_of(tile), phases[task / tiles]);
    });
  }

 private:
  /// `channels` are those of each group's result.
  void convolve(const KernelCall& call, const Patches::Patch& patch, const float* staged, Range channels,
                Range phases) const {
    if (geometry_.depthwise) staged += channels.begin;
    const float* const weights = call.input<float>(1) + channels.begin * direction_.weight_stride_by_result;
    float* const result = call.output<float>(0) + start_of(patch, direction_) + channels.begin;
    const std::int64_t sources = direction_.source_channels / geometry_.groups;
    const std::int64_t results = direction_.result_channels / geometry_.groups;
    for (const Phase& phase : std::span(phases_).subspan(phases.begin, phases.size())) {
      for (std::int64_t group = 0; group < geometry_.groups; ++group) {
        gemm({.rows = phase.steps_in(patch),
              .columns = channels.size(),
              .depth = std::ssize(phase.terms),
              .a = {staged + group * sources, Axis(phase.windows.data()), Axis(phase.terms.data())},
              .b = {weights + group * geometry_.group_outputs(), phase.weight_axis(),
                    direction_.weight_stride_by_result},
              .c = {result + group * results, Axis(phase.results.data())},
              .per_column = geometry_.depthwise,
              .in_bf16 = geometry_.in_bf16});
      }
    }
  }

  Geometry geometry_;
  Direction direction_;
  Patches patches_;
  std::vector<Phase> phases_;
};

/// weights[terms, channels] = the sum over patches of windows[steps, terms]^T x gradient[steps, channels].
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const Geometry& geometry)
      : geometry_(geometry),
        direction_(forward(geometry_)),
        patches_(geometry_.images, direction_.y.walk, direction_.x.walk, geometry_.inputs),
        phase_(geometry_, direction_, patches_, 0, 0),
        sum_(patches_.count(), std::ssize(phase_.terms) * geometry.outputs, kMostShares) {}

  [[nodiscard]] std::size_t scratch_bytes() const override { return sum_.scratch_bytes(); }

  void run(const KernelCall& call) const override {
    const Tiling tiling = Tiling{{std::ssize(phase_.terms), kTermsOfTask, kTermsOfSquare},
                                 Ranges::whole(geometry_.group_outputs()),
                                 kTermsOfSquare}
                              .for_team(call.context.team, sum_.shares().count(),
                                        sum_.shares().longest() * patches_.most_steps() * geometry_.groups);
    const Patches::Staging staging(patches_, call.input<float>(0), call.context.team);
    sum_.run(call, tiling.count(), [&](Range share, std::int64_t tile, float* sums) {
      sum_share(call, staging, share, tiling.rows_of(tile), tiling.columns_of(tile), sums);
    });
  }

 private:
  static constexpr std::int64_t kMostShares = 64;
  static constexpr std::int64_t kTermsOfTask = 384;
  /// The GEMM transposes this many at a time.
  static constexpr std::int64_t kTermsOfSquare = 16;

  void sum_share(const KernelCall& call, const Patches::Staging& staging, Range share, Range terms,
                 Range channels, float* sums) const {
    const std::int64_t outputs = geometry_.outputs;
    for (std::int64_t index = share.begin; index < share.end; ++index) {
      const Patches::Patch patch = patches_[index];
      const float* const staged = staging.of(index, patch) + (geometry_.depthwise ? channels.begin : 0);
      const float* const gradient = call.input<float>(1) + start_of(patch, direction_);
      for (std::int64_t group = 0; group < geometry_.groups; ++group) {
        const std::int64_t column = group * geometry_.group_outputs() + channels.begin;
        gemm({.rows = terms.size(),
              .columns = channels.size(),
              .depth = phase_.steps_in(patch),
              .a = {staged + group * geometry_.group_inputs(), Axis(phase_.terms.data() + terms.begin),
                    Axis(phase_.windows.data())},
              .b = {gradient + column, outputs},
              .c = {sums + terms.begin * outputs + column, outputs},
              .accumulate = index > share.begin,
              .per_column = geometry_.depthwise,
              .in_bf16 = geometry_.in_bf16});
      }
    }
  }

  Geometry geometry_;
  Direction direction_;
  Patches patches_;
  Phase phase_;
  SharedSum sum_;
};

/// One of the three ops, with the shapes of the forward one.
struct ConvolutionOp {
  ConvolutionOp(ConvolutionKind op, bool is_oihw, const Attributes& op_attributes, const Shape& first,
                const Shape& second, const Shape& output)
      : kind(op),
        oihw(is_oihw),
        attributes(op_attributes),
        x(op == ConvolutionKind::input_gradient ? output : first),
        weights(op == ConvolutionKind::weight_gradient ? output : second),
        y(op == ConvolutionKind::forward          ? output
          : op == ConvolutionKind::input_gradient ? first
                                                  : second) {
    if (oihw) weights = {weights[2], weights[3], weights[1], weights[0]};
  }

  /// A matrix unit multiplies so fast that the method's maps would cost more than they save.
  [[nodiscard]] std::optional<WinogradOp> for_winograd() const {
    const Bf16Kernel* const in_bf16 = runs_in_bf16(attributes, weights) ? &best_bf16_kernel() : nullptr;
    if (attributes.integer("groups") != 1 || (in_bf16 != nullptr && in_bf16->multiply != nullptr))
      return std::nullopt;
    std::optional<WinogradOp> op = WinogradOp::if_it_pays(kind, Window::of(attributes, x, y, weights), x, y);
    if (op) {
      op->oihw = oihw;
      op->in_bf16 = in_bf16;
    }
    return op;
  }

  [[nodiscard]] KernelPtr bind() const {
    if (const std::optional<WinogradOp> op = for_winograd()) return op->bind();
    if (oihw)
      fail<Error>("only Winograd's kernels take weights in PyTorch's order. Please report this fault.");
    const Geometry geometry(attributes, x, weights, y);
    if (kind == ConvolutionKind::weight_gradient) return std::make_unique<WeightGradient>(geometry);
    return std::make_unique<Convolution>(geometry, kind == ConvolutionKind::forward ? forward : backward);
  }

  ConvolutionKind kind;
  bool oihw;
  const Attributes& attributes;
  Shape x, weights, y;
};

template <ConvolutionKind kKind, bool kOihw = false>
KernelPtr bind_convolution(const KernelSpec& spec) {
  return ConvolutionOp(kKind, kOihw, spec.attributes, spec.inputs[0].shape, spec.inputs[1].shape,
                       spec.outputs[0].shape)
      .bind();
}

/// Only Winograd's kernels take the weights of compile/convolutions.cpp, since they copy each weight anyway.
template <ConvolutionKind kKind>
KernelEntry entry_for_oihw(std::string_view op) {
  return {op, bind_convolution<kKind, true>, [](const Attributes& attributes, const Types& inputs) {
            return only_f32(attributes, inputs) &&
                   ConvolutionOp(kKind, true, attributes, inputs[0].shape, inputs[1].shape,
                                 attributes.integers("shape"))
                       .for_winograd()
                       .has_value();
          }};
}

const Registration kForward({"conv", bind_convolution<ConvolutionKind::forward>, only_f32});
const Registration kInputGradient({"conv_input_grad", bind_convolution<ConvolutionKind::input_gradient>,
                                   only_f32});
const Registration kWeightGradient({"conv_weight_grad", bind_convolution<ConvolutionKind::weight_gradient>,
                                    only_f32});
const Registration kForwardOihw(entry_for_oihw<ConvolutionKind::forward>("conv_oihw"));
const Registration kInputGradientOihw(
    entry_for_oihw<ConvolutionKind::input_gradient>("conv_input_grad_oihw"));
const Registration kWeightGradientOihw(
    entry_for_oihw<ConvolutionKind::weight_gradient>("conv_weight_grad_oihw"));

}  // namespace
}  // namespace shoal::detail::cpu
