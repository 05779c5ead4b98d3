#pragma once

// The collectives in their plain forms, which the communicator's kinds describe. `axis` holds the attributes
// of a named axis.

#include "ops/named_axes.h"

namespace shoal::detail {

Arrays all_reduce(Collective::Kind kind, const Attributes& axis, const Arrays& operands);
Array gather_rows(const Attributes& axis, const Array& x);
Array sum_own_row(const Attributes& axis, const Array& x);
Array exchange_rows(const Attributes& axis, const Array& x);
/// Member i gets the operand of member `sources[i]`, or zeros for -1.
Array permute(const Attributes& axis, const Array& x, const Shape& sources);
Array own_index(const Attributes& axis);

}  // namespace shoal::detail
