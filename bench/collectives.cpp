// Runs all-reduces among CPU devices, for bench/cores.py to count their instructions.

#include <cstdlib>

#include <fmt/core.h>

#include "shoal/core.h"

using namespace shoal;

int main(int count, char** words) {
  if (count != 4) {
    fmt::print(stderr, "usage: collectives DEVICES ELEMENTS ROUNDS\n");
    return 2;
  }
  const int devices = std::stoi(words[1]);
  configure_cpu({.devices = devices, .threads = 1});
  const auto step = [](const Array& x, const Array& /*none*/) { return std::pair{pmax(x, "i"), Array()}; };
  const auto rounds = pmap([&](const Array& x) { return scan(step, x, zeros({std::stoi(words[3])})).first; },
                           {.axis_name = "i"});
  return max(rounds(ones({devices, std::stoi(words[2])}))).item<float>() == 1 ? 0 : 1;
}
