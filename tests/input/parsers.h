#pragma once

// Every parser of users' files behind one signature, for the seeded tests and for libFuzzer.

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::test {

struct Parser {
  /// Reads `input`, which is also the content of `file`. It may throw InvalidArgument, and nothing else.
  /// Where it can check what it read, it throws std::logic_error if that is wrong.
  std::function<void(std::string_view input, const std::filesystem::path& file)> read;
  /// Inputs that it accepts, to mutate.
  std::vector<std::string> seeds;
};

/// Run it in tests/. `scratch` is a folder that lasts as long as the result.
std::map<std::string, Parser> all_parsers(const std::filesystem::path& scratch);

/// Whether the parser accepted the input.
bool try_parser(const Parser& parser, std::string_view input, const std::filesystem::path& scratch);

}  // namespace shoal::test
