#pragma once

// What must hold for any function of arrays, be it one op or a random program.

#include <functional>

#include <gtest/gtest.h>

#include "ops/tensor.h"

namespace shoal::test {

using Function = std::function<Arrays(const Arrays&)>;

/// A function, with a source of inputs for it.
struct Subject {
  Function function;
  /// Fresh arrays, with the same dtypes and shapes for every seed.
  std::function<Arrays(unsigned seed)> inputs;
};

Subject make_subject(Function function, const std::vector<Operand>& operands, DType dtype);

/// Maps the inputs, then a cotangent for each output, to the gradients of the inputs.
Subject gradient_of(const Subject& subject);

/// `subject` under vmap, with every input mapped.
Subject batch_of(const Subject& subject);

::testing::AssertionResult all_match(const Arrays& actual, const Arrays& expected, Accuracy accuracy);

/// The gradient of each f64 input against central differences along a random direction.
::testing::AssertionResult gradient_matches_differences(const Subject& subject);

/// The results against those for the same inputs widened to f64.
::testing::AssertionResult matches_f64(const Subject& subject);

/// vmap against a loop: with all inputs mapped along their first axis, and each alone along its last.
::testing::AssertionResult vmap_matches_loop(const Subject& subject, Accuracy accuracy);

/// jit against running op by op, for the call that compiles and for the next.
::testing::AssertionResult compiled_matches_unfused(const Subject& subject, Accuracy accuracy);

/// The same where operands are transposed, sliced, strided or flipped, which the compiler turns into views.
::testing::AssertionResult compiled_handles_views(const Subject& subject, Accuracy accuracy);

/// The same with some or all inputs donated. The others must keep their values.
::testing::AssertionResult compiled_handles_donation(const Subject& subject, Accuracy accuracy);

}  // namespace shoal::test
