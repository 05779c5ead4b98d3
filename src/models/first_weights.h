#pragma once

#include "shoal/models.h"

namespace shoal::detail {

/// `Network::init`, for a Spec that has been checked.
models::Network first_weights(const Array& key, const models::Spec& spec);

}  // namespace shoal::detail
