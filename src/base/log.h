#pragma once

#include <cstdio>
#include <functional>
#include <string>

namespace shoal::detail {

/// `log`, or one that writes to stderr.
inline std::function<void(const std::string&)> log_or_default(std::function<void(const std::string&)> log) {
  if (log) return log;
  return [](const std::string& line) { std::fputs((line + '\n').c_str(), stderr); };
}

}  // namespace shoal::detail
