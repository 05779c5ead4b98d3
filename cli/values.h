#pragma once

// Reading the values of flags, settings and metadata from text.

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "shoal/error.h"

namespace shoal::cli {

/// Ends the command as bad usage or input.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw InvalidArgument(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// A flag, which is also a key of config files.
struct SettingInfo {
  const char* name;
  const char* placeholder;
  const char* group;
  const char* help;
  /// The smallest number allowed. Where it is 1, a 0 in TrainSettings means that the setting is not used.
  int least = 0;
};

/// A value as it was written, and where, such as "--batch".
struct Written {
  std::string text;
  std::string origin;
  /// The smallest number allowed.
  int least = 0;
};

/// Written as "1000000", "512MiB" or "1.5GB".
struct ByteCount {
  std::int64_t bytes = 0;
};

/// Per second, written as "10Gbit" or "25GB".
struct ByteRate {
  std::int64_t bytes = 0;
};

/// "1.5 GiB".
std::string rounded_size(std::int64_t bytes);
/// "1536MiB", which parses to the same.
std::string exact_size(std::int64_t bytes);

void parse(const Written& written, ByteCount& value);
void parse(const Written& written, ByteRate& value);
void parse(const Written& written, std::string& value);
void parse(const Written& written, bool& value);
void parse(const Written& written, int& value);
void parse(const Written& written, std::int64_t& value);
void parse(const Written& written, std::uint64_t& value);
void parse(const Written& written, double& value);
void parse(const Written& written, std::vector<std::int64_t>& values);

/// The parts between commas. An empty text has none.
std::vector<std::string> split_list(std::string_view text);

}  // namespace shoal::cli
