#pragma once

#include <cstdint>
#include <string_view>

#include "base/fail.h"
#include "shoal/array.h"

namespace shoal::nn {

inline void check_size(std::string_view layer, std::string_view name, std::int64_t size) {
  if (size < 1) detail::fail("{}: {} is {}. Make it at least 1.", layer, name, size);
}

inline void check_features(std::string_view layer, const Array& x, std::int64_t features) {
  if (x.ndim() == 0 || x.shape(-1) != features) {
    detail::fail("{}: the input has shape {}, but the layer was made for {} features on the last axis.",
                 layer, to_string(x.shape()), features);
  }
}

inline void check_sequences(std::string_view layer, const Array& x) {
  if (x.ndim() != 3) {
    detail::fail("{}: the input has shape {}. Give it as [batch, time, features].", layer,
                 to_string(x.shape()));
  }
}

}  // namespace shoal::nn
