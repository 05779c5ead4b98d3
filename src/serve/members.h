#pragma once

// The arithmetic of an ensemble, which is the same within a graph and between graphs.

#include <vector>

#include "shoal/ensemble.h"

namespace shoal::detail {

/// The same models, each taking the inputs of their joint signature and giving probabilities or its units.
std::vector<serve::Member> align(const std::vector<serve::Member>& members);

/// Of those `outputs` that are defined, of which there is at least one.
Array combine(const Arrays& outputs, serve::Combine how);

}  // namespace shoal::detail
