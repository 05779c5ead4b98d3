#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "shoal/array.h"
#include "shoal/error.h"

namespace shoal::test {

/// Equal shapes, and elements within `tolerance` * max(1, |expected|). NaN matches NaN.
inline ::testing::AssertionResult all_close(const Array& actual, const Array& expected,
                                            double tolerance = 1e-5) {
  if (actual.shape() != expected.shape()) {
    return ::testing::AssertionFailure()
           << "shape " << to_string(actual.shape()) << ", expected " << to_string(expected.shape());
  }
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> want = expected.to_vector<double>();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::isfinite(want[i]) && std::abs(got[i] - want[i]) <= tolerance * std::max(1.0, std::abs(want[i])))
      continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << got[i] << ", expected " << want[i];
  }
  return ::testing::AssertionSuccess();
}

inline std::vector<std::byte> bytes_of(const Array& x) {
  std::vector<std::byte> bytes(x.nbytes());
  x.read(x.dtype(), bytes);
  return bytes;
}

inline ::testing::AssertionResult same_bits(const Array& actual, const Array& expected) {
  if (actual.dtype() == expected.dtype() && actual.shape() == expected.shape() &&
      bytes_of(actual) == bytes_of(expected)) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << actual << "\ndiffers from\n" << expected;
}

/// `action` throws an `Exception` whose message contains every one of `fragments`.
template <class Exception = InvalidArgument, class Action>
::testing::AssertionResult throws(const Action& action, const std::vector<std::string>& fragments) {
  try {
    action();
  } catch (const Exception& error) {
    const std::string message = error.what();
    for (const std::string& fragment : fragments) {
      if (message.find(fragment) == std::string::npos) {
        return ::testing::AssertionFailure() << '"' << fragment << "\" is missing from: " << message;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace shoal::test
