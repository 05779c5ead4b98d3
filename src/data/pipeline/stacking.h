#pragma once

// Joining elements into batches, and cutting batches into rows. Arrays stay on their devices.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/element.h"

namespace shoal::data {
struct PaddingOptions;
}

namespace shoal::detail {

/// "f32" or "bytes".
std::string_view type_name(const data::ValueType& type);

/// Throws unless both have the same paths and types. `caller` starts the message, here and below.
void check_alike(std::string_view caller, const data::Element& first, const data::Element& other);

/// `elements`, which are one or more, along a new first axis. Without `padding` their shapes must be equal.
data::Element stack_elements(std::string_view caller, std::span<const data::Element> elements,
                             const data::PaddingOptions* padding = nullptr);
/// Throws unless `padding` has the leaves, ranks and types of `element`.
void check_padding(std::string_view caller, const data::PaddingOptions& padding,
                   const data::Element& element);

/// The length of the first axis, which all leaves must share.
std::int64_t count_rows(std::string_view caller, const data::Element& batch);
data::Element row_of(const data::Element& batch, std::int64_t row);
/// With each array in one piece on the host, so that taking a row copies that row alone.
data::Element contiguous(const data::Element& element);

}  // namespace shoal::detail
