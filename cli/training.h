#pragma once

// From the settings of a command to the library's trainer and planner.

#include "built_in.h"
#include "shoal/plan.h"
#include "train_settings.h"

namespace shoal::cli {

using NetworkTrainer = Trainer<models::Network, data::Examples>;

// `options` have what `settings` do not: devices, a folder, a log, a wait.

/// The trainer of both `train` and `bench`. With --mesh auto it plans first.
NetworkTrainer make_trainer(const BuiltIn& model, TrainSettings& settings,
                            const data::Source<data::Examples>& source, TrainerOptions options);

Plan make_plan(const BuiltIn& model, const TrainSettings& settings,
               const data::Source<data::Examples>& source, TrainerOptions options,
               const PlanOptions& machines);

bool splits_state(const TrainSettings& settings);
/// How many devices the mesh of these settings has. 0 if it takes what is there.
int devices_of_mesh(const std::string& mesh);

}  // namespace shoal::cli
