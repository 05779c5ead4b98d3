#include "cluster/initialize.h"

#include <atomic>
#include <cstdlib>

#include "base/cores.h"
#include "base/environment.h"
#include "base/fail.h"
#include "base/log.h"
#include "cluster/job.h"

namespace shoal::detail {
namespace {

ServerMain server_main = nullptr;
std::atomic<int> lone_scopes = 0;

}  // namespace

bool register_server_main(ServerMain serve) { return (server_main = serve) != nullptr; }

void join_launched_job(const Log& log, const CancellationToken& cancellation) {
  // Only `shoal launch` sets it. The tasks of srun or mpirun may well be meant to train apart.
  if (environment("SHOAL_RESTARTS").empty() || lone_scopes > 0 || distributed::is_initialized()) return;
  distributed::JobOptions job{.log = log};
  job.wait.cancellation = cancellation;
  distributed::initialize(job);
}

TrainingAlone::TrainingAlone() { ++lone_scopes; }
TrainingAlone::~TrainingAlone() { --lone_scopes; }

}  // namespace shoal::detail

void shoal::distributed::initialize(const JobOptions& options) {
  using namespace detail;
  if (is_initialized()) fail("initialize: this process has joined its job already. Call it once.");
  const std::optional<Placement> placement = find_placement(options);
  if (!placement) return;
  if (placement->is_evaluator) {
    log_or_default(options.log)(
        "TF_CONFIG makes this process the evaluator. The workers validate by themselves, so it has nothing "
        "to do.");
    std::exit(0);
  }
  if (!placement->hosted) share_cores(placement->local_workers);
  if (!placement->server) return Job::join(*placement, options);
  server_main(*placement, options);
  std::exit(0);
}
