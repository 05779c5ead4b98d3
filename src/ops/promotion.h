#pragma once

// JAX's type promotion, with its weakly typed scalars.

#include "ops/storage.h"

namespace shoal::detail {

/// Nothing is recorded if `x` has this dtype and weakness already, or is a literal.
Array convert(const Array& x, DType dtype, bool weak = false);
/// Each array in the dtype and weakness of the matching type.
Arrays convert(const Arrays& arrays, const Types& types);

/// The scalar type in which operands of these types are combined.
Type common_type(const Types& types);

/// The operands in their common dtype.
Arrays promote(const Arrays& operands);
/// The same, with integers and booleans becoming f32.
Arrays promote_to_float(const Arrays& operands);
/// The same, with booleans becoming i32.
Arrays promote_to_number(const Arrays& operands);

}  // namespace shoal::detail
