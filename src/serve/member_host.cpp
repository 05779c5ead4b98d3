#include "serve/member_host.h"

#include <random>

#include <poll.h>

#include "base/fail.h"

namespace shoal::detail {
namespace {

constexpr int kPollMilliseconds = 20;

}  // namespace

MemberHost::MemberHost(const serve::Member& member, const serve::Site& site, int threads,
                       const serve::EnsembleOptions& options, const WaitLimit& limit)
    : graph_({member}, {site.target.empty() ? start(member.name, threads, options, limit) : site},
             serve::Combine::mean, limit, security_) {}

serve::Site MemberHost::start(const std::string& name, int threads, const serve::EnsembleOptions& options,
                              const WaitLimit& limit) {
  // Other users of this host can reach loopback too.
  std::random_device secret;
  security_.token = fmt::format("{:08x}{:08x}{:08x}{:08x}", secret(), secret(), secret(), secret());
  const Child& process = process_.emplace(Child::Options{
      .command = {options.command, "server", "--cluster", R"({"member": ["127.0.0.1:0"]})", "--job", "member",
                  "--task", "0", "--devices", "1", "--threads", std::to_string(threads)},
      .variables = {{"SHOAL_TOKEN", security_.token}},
      .prefix = fmt::format("[{}] ", name),
      .take_output = [this](std::string_view lines) { printed_ += lines; }});
  options.log(fmt::format("{} is process {}.", name, process.id()));
  const auto started = std::chrono::steady_clock::now();
  for (; printed_.empty(); check()) {
    if (limit.cancellation.cancelled()) fail<Cancelled>("cancelled while the process of {} started.", name);
    if (std::chrono::steady_clock::now() - started > limit.timeout)
      fail<DeadlineExceeded>("the process of {} did not start in {:g} s. Raise the time-out.", name,
                             limit.timeout.count());
    pollfd output{process.pipes().front(), POLLIN, 0};
    ::poll(&output, 1, kPollMilliseconds);
  }
  return {"/cpu:0", printed_.substr(0, printed_.find('\n'))};
}

void MemberHost::check() {
  if (!process_) return;
  process_->relay();
  if (const std::optional<int> status = process_->reap()) {
    fail<TaskLost>("process {} {} {}.", process_->id(),
                   *status < 0 ? "was killed by signal" : "exited with status", std::abs(*status));
  }
}

}  // namespace shoal::detail
