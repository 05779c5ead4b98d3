#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace shoal {

/// Where some data is: files, folders and shell patterns, in the order in which they are read.
struct Paths {
  Paths() = default;
  Paths(const char* one) : Paths(std::string(one)) {}
  Paths(const std::filesystem::path& one) : Paths(one.string()) {}
  Paths(std::string one) {
    if (!one.empty()) entries.push_back(std::move(one));
  }
  Paths(std::vector<std::string> several) : entries(std::move(several)) {}

  [[nodiscard]] bool empty() const { return entries.empty(); }
  /// For messages: "a.csv", or "a.csv and 2 more".
  [[nodiscard]] std::string name() const {
    if (entries.size() < 2) return empty() ? "" : entries.front();
    return entries.front() + " and " + std::to_string(entries.size() - 1) + " more";
  }

  friend bool operator==(const Paths&, const Paths&) = default;

  std::vector<std::string> entries;
};

}  // namespace shoal
