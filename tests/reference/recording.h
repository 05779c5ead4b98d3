#pragma once

// The JSON files in this folder are results recorded from JAX 0.10 and TensorFlow 2.19. Each explains its own
// format.

#include <string>

#include <nlohmann/json.hpp>

#include "shoal/array.h"

namespace shoal::test {

using Json = nlohmann::json;

/// The cases of `name`.json.
Json recorded_cases(const std::string& name);

/// `nested` is a number, a boolean, "nan", or nested lists of those. `dtype` is NumPy's name for it.
Array recorded_array(const Json& nested, const std::string& dtype = "float32");

}  // namespace shoal::test
