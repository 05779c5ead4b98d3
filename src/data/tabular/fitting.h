#pragma once

// Making a plan: first the kind of each column from a survey, then its statistics from the training rows.

#include <string>
#include <vector>

#include "data/tabular/plan.h"
#include "data/tabular/survey.h"

namespace shoal::detail {

/// The columns that the options leave in play, the target among them. Throws if they name one that is
/// missing.
std::vector<std::size_t> candidate_columns(const TableFiles& table, const data::TableOptions& options);

/// A plan without statistics. `notes` gets the columns that are left out, and why.
TablePlan choose_columns(const TableFiles& table, const Survey& survey, const data::TableOptions& options,
                         std::vector<std::string>& notes);

/// Fills the statistics in, in one pass. `notes` gets what the model will see.
void fit_statistics(TablePlan& plan, TableFiles& table, const Survey& survey,
                    const data::TableOptions& options, std::vector<std::string>& notes);

/// The first few names, and how many more there are.
std::string list_some(const std::vector<std::string>& names);

}  // namespace shoal::detail
