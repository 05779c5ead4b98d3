#pragma once

#include <cmath>
#include <string_view>

#include "base/fail.h"

namespace shoal::optim {

// Each comparison is written so that NaN fails it.

inline void check_not_negative(std::string_view caller, std::string_view name, double value) {
  if (!(value >= 0 && std::isfinite(value))) {
    detail::fail("{}: {} is {}. Make it finite and at least 0.", caller, name, value);
  }
}

template <class Number>
void check_positive(std::string_view caller, std::string_view name, Number value) {
  if (!(value > 0 && std::isfinite(value))) {
    detail::fail("{}: {} is {}. Make it finite and more than 0.", caller, name, value);
  }
}

inline void check_decay(std::string_view caller, std::string_view name, double value) {
  if (!(value >= 0 && value < 1)) {
    detail::fail("{}: {} is {}. Make it at least 0 and less than 1.", caller, name, value);
  }
}

}  // namespace shoal::optim
