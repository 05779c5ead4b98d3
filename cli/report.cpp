#include "shoal/report.h"

#include <filesystem>

#include "commands.h"
#include "output.h"

namespace shoal::cli {

void write_report(const std::vector<std::string>& folders, std::string out) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (out.empty()) out = folders.size() == 1 ? folders.front() : ".";
  const fs::path file =
      fs::is_directory(out, ignored) || out.ends_with('/') ? fs::path(out) / "report.html" : fs::path(out);
  report::write_page({folders.begin(), folders.end()}, file.lexically_normal());
  print_result(file.lexically_normal().string() + '\n');
}

}  // namespace shoal::cli
