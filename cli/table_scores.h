#pragma once

// How a model of a table does against a trivial one. Memory does not grow with the rows.

#include "data_kind.h"
#include "shoal/tables.h"

namespace shoal::cli {

/// The accuracy of always answering the commonest training class, and the AUC of each class against the rest,
/// averaged over the classes that are present.
Figures score_classes(const data::Preparation& preparation, const Predictor& predictor, const Source& source);

/// RMSE in the target's units, that of always answering the training mean, and R².
Figures score_regression(const data::Preparation& preparation, const Predictor& predictor,
                         const Source& source);

}  // namespace shoal::cli
