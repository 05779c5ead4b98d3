#pragma once

// Checked reads of the user's source, and the part of an evaluation that meshes share.

#include "base/function_ref.h"
#include "graph/graph.h"
#include "shoal/evaluation.h"
#include "shoal/shard_sum.h"

namespace shoal::detail {

/// Throws unless every leaf has one row per index. With `seeds`, it calls the source's `draw`.
Arrays read_examples(const data::Source<Arrays>& source, data::Indices indices, data::Seeds seeds = {});

/// Those examples, in the source's order.
Arrays read_rows(const data::Source<Arrays>& source, RowRange rows);

/// Gives the sums of one evaluation pass.
using ScorePass = std::function<Arrays(const Arrays& model, const Arrays& batch)>;
/// `sum_passes` has to trace its argument, and to add up what that gives for all passes over the source. It
/// is called twice if the loss or a metric needs totals.
Evaluation evaluate_by(const Objective& objective, FunctionRef<Arrays(const ScorePass&)> sum_passes);

/// The names of the metrics that an evaluation would give.
std::vector<std::string> metrics_of(const Objective& objective, const Types& model);

}  // namespace shoal::detail
