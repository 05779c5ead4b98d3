#pragma once

#include <filesystem>
#include <string>

#include "support/files.h"

namespace shoal::test {

/// A file of a run, without the measured times in a summary, which no two runs share.
inline std::string read_result(const std::filesystem::path& file) {
  if (file.filename() != "summary.json") return read_file(file);
  std::string text;
  for (const std::string& line : lines_of(read_file(file))) {
    if (line.find("_seconds\"") == std::string::npos) text += line + '\n';
  }
  return text;
}

}  // namespace shoal::test
