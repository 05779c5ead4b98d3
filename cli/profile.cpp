#include "profile.h"

#include <fstream>

#include <fmt/core.h>

#include "output.h"
#include "shoal/error.h"

namespace shoal::cli {

void report_profile(const Profiler& profiler, const std::filesystem::path& file) {
  print_log(profiler.summary());
  std::ofstream stream(file);
  if (!(stream << profiler.chrome_trace() << std::flush)) {
    throw IoError(
        fmt::format("cannot write {}. Check the folder's permissions and the free space.", file.string()));
  }
  print_log(fmt::format("Wrote {}. Open it at ui.perfetto.dev.", file.string()));
}

}  // namespace shoal::cli
