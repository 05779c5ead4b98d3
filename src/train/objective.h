#pragma once

// Checked calls of the user's loss and source.

#include "shoal/evaluation.h"
#include "shoal/shard_sum.h"

namespace shoal::detail {

/// Throws unless every leaf has one row per index.
Arrays read_examples(const data::Source<Arrays>& source, data::Indices indices);

/// Throws unless the sum, the count and the metrics are scalars.
nn::Loss compute_loss(const Objective& objective, Arrays& model, const Arrays& batch, nn::Pass pass);

Arrays read_rows(const data::Source<Arrays>& source, RowRange rows);
/// In an evaluation pass, and in f64.
nn::Loss score(const Objective& objective, Arrays model, const Arrays& batch);
/// From the sum of all scores.
Evaluation evaluation_of(const nn::Loss& total);

}  // namespace shoal::detail
