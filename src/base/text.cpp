#include "base/text.h"

#include <array>

#include <fmt/core.h>

namespace shoal::detail {

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits.at(unit));
}

std::string indent(std::string_view lines) {
  std::string text;
  for (const char character : lines) {
    if (text.empty() || text.back() == '\n') text += "  ";
    text += character;
  }
  return text;
}

}  // namespace shoal::detail
