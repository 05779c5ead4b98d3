#pragma once

// What a Trainer or a plan is given, and what follows from that.

#include "shoal/trainer.h"
#include "step/traced_loss.h"

namespace shoal::detail {

/// A step's number is folded into its random key as 32 bits.
inline constexpr std::int64_t kMaxSteps = 0xFFFF'FFFF;

/// All arguments of a Trainer but its options.
struct TrainingInputs {
  const FlatModel& model;
  Objective objective;
  optim::Optimizer optimizer;
};

/// `options`, checked, with devices, a log and what else follows from them filled in.
TrainerOptions complete(TrainerOptions options, std::int64_t examples);

/// For the loss's training passes. Throws for a frozen path that has no leaf.
LossSetting training_setting(const TrainingInputs& inputs, const TrainerOptions& options);

}  // namespace shoal::detail
