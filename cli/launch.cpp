#include "commands.h"

namespace shoal::cli {

int launch(const LaunchArguments& arguments) {
  distributed::LaunchOptions options = arguments.options;
  if (arguments.timeout_seconds > 0) options.timeout = Seconds(arguments.timeout_seconds);
  if (arguments.min_workers > 0) options.min_workers = arguments.min_workers;
  return distributed::launch(options);
}

}  // namespace shoal::cli
