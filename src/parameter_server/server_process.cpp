// The process that a launcher has started as a parameter server.

#include <csignal>
#include <cstdlib>

#include "base/fail.h"
#include "base/log.h"
#include "cluster/initialize.h"
#include "cluster/job.h"
#include "cluster/membership_client.h"
#include "parameter_server/parameter_store.h"
#include "session/remote/task_server.h"

namespace shoal::detail {
namespace {

/// Returns once the job is over, and throws if this server is dropped from it.
void serve_parameters(const Placement& placement, const distributed::JobOptions& options) {
  // It has nothing to save: the workers keep the snapshots.
  std::signal(SIGTERM, [](int /*signal*/) { std::_Exit(0); });
  const NetworkAddress coordinator = NetworkAddress::resolve(placement.coordinator);
  NetworkAddress own = coordinator;
  own.host = coordinator.local_end();
  own.port = 0;
  const DeviceName name{.job = "ps", .task = placement.server};
  ParameterStore store;
  const std::unique_ptr<TaskServer> server =
      TaskServer::start(name, placement.server_address.empty() ? own.text() : placement.server_address,
                        {.security = options.security, .timeout = options.timeout},
                        std::bind_front(&ParameterStore::answer, &store));
  server->enter({});
  wire::Hello hello;
  hello.set_job(placement.job);
  hello.set_timeout_seconds(timeout_from(options.timeout).count());
  hello.mutable_server()->set_index(*placement.server);
  hello.mutable_server()->set_address(server->address());
  CancellationToken over;
  std::optional<wire::Notice> last;
  {
    const auto hear = [&](const wire::Notice& notice) {
      if (last || (!notice.has_ended() && !notice.has_evicted())) return;
      last = notice;
      over.cancel();
    };
    const MembershipClient client(
        {coordinator, security_from(options.security), log_or_default(options.log), placement.entry}, hello,
        hear, options.wait);
    server->join(over);
  }
  if (last->has_evicted())
    fail<JobEnded>("this server sent no heartbeat for {:g} s, and was dropped.", hello.timeout_seconds());
  // A job that fails is for its workers to report.
  if (last->ended().cause() == wire::Ended::BAD_INPUT) throw_ended(last->ended());
}

[[maybe_unused]] const bool kServesParameters = register_server_main(serve_parameters);

}  // namespace
}  // namespace shoal::detail
