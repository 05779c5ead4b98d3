#pragma once

#include <cstddef>
#include <string_view>

namespace shoal::detail {

/// The time that this takes says nothing about where they differ.
inline bool same_secret(std::string_view given, std::string_view secret) {
  if (given.size() != secret.size()) return false;
  unsigned difference = 0;
  for (std::size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i];
  return difference == 0;
}

}  // namespace shoal::detail
