#pragma once

// Checked calls of the user's loss and source.

#include "shoal/evaluation.h"

namespace shoal::detail {

/// Throws unless every leaf has one row per index.
Arrays read_examples(const data::Source<Arrays>& source, data::Indices indices);

/// Throws unless the sum, the count and the metrics are scalars.
nn::Loss compute_loss(const Objective& objective, Arrays& model, const Arrays& batch, nn::Pass pass);

}  // namespace shoal::detail
