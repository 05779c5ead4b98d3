#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shoal/models.h"

namespace shoal::detail {

/// Throws, naming it, for an option out of range.
void check_sampling(const models::SamplingOptions& options);

/// Draws the token that follows `text`, whose last `drawn` tokens came from here. It is done on the host, for
/// each text by itself. Nothing if the logits cannot be ranked.
std::optional<std::int32_t> sample_token(std::span<float> logits, std::span<const std::int32_t> text,
                                         std::size_t drawn, const models::SamplingOptions& options);

}  // namespace shoal::detail
