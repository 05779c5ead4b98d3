#include "cluster/inbox.h"

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>

#include <fcntl.h>

#include "base/fail.h"

namespace shoal::detail {
namespace {

std::atomic<int> doorbell = -1;

/// 0 stands for a notice.
void ring(int signal) {
  const int saved = errno;
  const auto byte = static_cast<unsigned char>(signal);
  // A full pipe wakes the reader all the same.
  [[maybe_unused]] const ssize_t written = ::write(doorbell, &byte, 1);
  errno = saved;
}

}  // namespace

LauncherInbox::LauncherInbox() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0)
    fail<IoError>("cannot make a pipe: {}. Raise the limit on open files.", std::strerror(errno));
  read_ = Descriptor(ends[0]);
  write_ = Descriptor(ends[1]);
  if (int none = -1; !doorbell.compare_exchange_strong(none, write_.get()))
    fail("launch: another launch is running in this process. Wait for it to end.");
}

void LauncherInbox::catch_signals() {
  for (const int signal :
       {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD, SIGPIPE}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    // As under nohup.
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;
    previous_.emplace_back(signal, action);
    action = {};
    action.sa_handler = ring;
    action.sa_flags = SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }
}

LauncherInbox::~LauncherInbox() {
  for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
  doorbell = -1;
}

void LauncherInbox::post(const wire::Notice& notice) {
  if (notice.has_heartbeat()) return;
  const std::lock_guard lock(mutex_);
  notices_.push_back(notice);
  ring(0);
}

std::vector<int> LauncherInbox::take_signals() {
  std::vector<int> signals;
  for (unsigned char byte = 0; ::read(read_.get(), &byte, 1) == 1;) {
    if (byte != 0 && byte != SIGCHLD && byte != SIGPIPE) signals.push_back(byte);
  }
  return signals;
}

std::vector<wire::Notice> LauncherInbox::take_notices() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

}  // namespace shoal::detail
