#pragma once

// Running one op at once, unfused. It is also the oracle that the compiler is tested against.

#include "ops/op.h"

namespace shoal::detail {

Arrays run_now(const Op& op, const Attributes& attributes, const Arrays& inputs, const Types& outputs);

/// Whether the op needs no substitute on `backend`.
bool can_run(const Backend& backend, const Op& op, const Attributes& attributes, const Types& inputs);

/// The op in terms of others: on f32 in place of 16-bit floats, or decomposed.
Arrays substitute(const Backend& backend, const Op& op, const Attributes& attributes, const Arrays& inputs);

/// The op's own kernel if it has one, or else the back end's.
KernelPtr bind_op(const Backend& backend, const KernelSpec& spec);

}  // namespace shoal::detail
