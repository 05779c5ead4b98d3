#pragma once

#include <numeric>
#include <random>

#include "input/helpers.h"
#include "shoal/data.h"

namespace shoal::test {

class Formats : public ::testing::Test {
 protected:
  std::string file(const std::string& name, std::string_view content) {
    return write_file(folder / name, content);
  }

  std::string random_text(std::string_view alphabet, std::size_t most) {
    std::string text(random() % (most + 1), ' ');
    for (char& letter : text) letter = alphabet[random() % alphabet.size()];
    return text;
  }

  static data::Examples all_of(const data::Source<data::Examples>& source) {
    Numbers indices(static_cast<std::size_t>(source.size));
    std::iota(indices.begin(), indices.end(), 0);
    return source.read(indices);
  }

  ScratchFolder folder;
  std::minstd_rand random{7};
};

}  // namespace shoal::test
