#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <gmock/gmock.h>
#include <zlib.h>

#include "shoal/records.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {

using Numbers = std::vector<std::int64_t>;
using Strings = std::vector<std::string>;

/// Gives a call one look at its condition, and no time to wait.
inline WaitLimit no_wait() { return {std::chrono::seconds(0)}; }

inline void await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::yield();
}

inline Array number(std::int64_t value) { return {Numbers{value}, {}}; }

/// The first leaf's values, of one element after another.
template <class Range>
Numbers numbers_in(Range&& elements) {
  Numbers all;
  for (const data::Element& element : elements) {
    for (const std::int64_t value : element.array().to_vector<std::int64_t>()) all.push_back(value);
  }
  return all;
}

/// The same for the strings of one leaf.
template <class Range>
Strings strings_in(Range&& elements, std::size_t leaf = 0) {
  Strings all;
  for (const data::Element& element : elements) {
    for (const std::string& text : element.bytes(leaf).to_vector()) all.push_back(text);
  }
  return all;
}

/// Adds a member to a gzip file.
inline std::string append_gzip(const std::filesystem::path& path, std::string_view content) {
  gzFile file = gzopen(path.c_str(), "ab");
  gzwrite(file, content.data(), static_cast<unsigned>(content.size()));
  gzclose(file);
  return path;
}

}  // namespace shoal::test
