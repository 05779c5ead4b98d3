#pragma once

#include "input/parsers.h"

namespace shoal::test {

/// Takes a wire::Graph as a server does, and runs it. The seeds hold every op that a server knows.
Parser graph_parser(const std::filesystem::path& scratch);

}  // namespace shoal::test
