#include <csignal>

#include "commands.h"
#include "model_set.h"
#include "output.h"
#include "shoal/session.h"
#include "shoal/trainer.h"

namespace shoal::cli {

void server(const ServerArguments& arguments, const Hardware& hardware) {
  std::signal(SIGPIPE, SIG_IGN);
  flow::ServerOptions options{
      .devices = hardware.start(), .root = arguments.root, .max_memory = arguments.max_memory.bytes};
  if (arguments.max_ops > 0) options.max_ops = arguments.max_ops;
  if (hardware.timeout_seconds > 0) options.timeout = Seconds(hardware.timeout_seconds);
  const StopSignals signals;
  const flow::Server task(cluster_of(arguments.cluster), arguments.job, arguments.task, options);
  print_log(fmt::format("/job:{}/task:{} serves at {}.", arguments.job, arguments.task, task.target()));
  print_result(task.target() + '\n');
  task.join(signals.token());
}

}  // namespace shoal::cli
