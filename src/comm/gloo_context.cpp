// Gloo has no call that takes a socket. So each of its pairs accepts a connection from this process, and the
// descriptor that it gets is then made to refer to the real one.

#include "comm/gloo_context.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <future>
#include <system_error>

#include <fcntl.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "shoal/error.h"

namespace shoal::detail {
namespace {

namespace tcp = gloo::transport::tcp;

/// Gloo's waits end in an abort from outside, never by its own clock.
constexpr std::chrono::milliseconds kGlooForever = std::chrono::hours(24) * 365;
/// Another process would have to win a race of microseconds this often.
constexpr int kMostPairings = 20;

void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

/// Runs `work` on the thread of a device, which meanwhile reads and accepts nothing.
class DeviceTask final : private tcp::Handler {
 public:
  static void run(tcp::Device& device, std::packaged_task<void()> work) {
    std::future<void> done = work.get_future();
    DeviceTask task(device, std::move(work));
    device.registerDescriptor(task.trigger_.get(), EPOLLIN, &task);
    done.get();
  }

 private:
  DeviceTask(tcp::Device& device, std::packaged_task<void()> work) : device_(device), work_(std::move(work)) {
    require_success(trigger_.get() >= 0);
  }

  void handleEvents(int /*events*/) override {
    device_.unregisterDescriptor(trigger_.get(), this);
    // This object may be gone as soon as the work is done.
    std::exchange(work_, {})();
  }

  tcp::Device& device_;
  std::packaged_task<void()> work_;
  Descriptor trigger_{::eventfd(1, EFD_CLOEXEC)};
};

/// Gloo's thread spins while another holds the lock of a connection. If it could preempt that one on a shared
/// core, it would spin away a whole time slice, so it inherits a policy under which waking does not preempt.
std::shared_ptr<gloo::transport::Device> start_device() {
  return std::async(std::launch::async,
                    [] {
                      const sched_param no_priority{};
                      ::sched_setscheduler(0, SCHED_BATCH, &no_priority);
                      return tcp::CreateDevice("127.0.0.1");
                    })
      .get();
}

/// The end of an IPv4 socket that `ask` gives, or zeros.
std::pair<in_addr_t, in_port_t> end_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_in end{};
  socklen_t length = sizeof end;
  if (ask(socket, reinterpret_cast<sockaddr*>(&end), &length) != 0 || end.sin_family != AF_INET) return {};
  return {end.sin_addr.s_addr, end.sin_port};
}

/// The descriptor of this process at the other end of `socket`, or -1.
int other_end_of(const Descriptor& socket) {
  const std::pair wanted{end_of(socket.get(), ::getpeername), end_of(socket.get(), ::getsockname)};
  if (wanted.first.second == 0) return -1;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int other = std::stoi(entry.path().filename());
    if (end_of(other, ::getsockname) == wanted.first && end_of(other, ::getpeername) == wanted.second)
      return other;
  }
  return -1;
}

/// Makes the descriptor of `pair` refer to what `source` does.
void redirect(tcp::Device& device, gloo::transport::Pair& pair, int descriptor, const Descriptor& source) {
  require_success(source.get() >= 0 && ::dup3(source.get(), descriptor, O_CLOEXEC) >= 0);
  device.registerDescriptor(descriptor, EPOLLIN, &dynamic_cast<tcp::Handler&>(pair));
}

/// On the device's thread. Gives the descriptor of a new pair that takes itself for connected, and hears
/// nothing.
int make_idle_pair(tcp::Device& device, gloo::transport::Context& context, int peer) {
  for (int attempt = 0; attempt < kMostPairings; ++attempt) {
    const Descriptor caller(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const Descriptor silence(::eventfd(0, EFD_CLOEXEC));
    require_success(caller.get() >= 0 && silence.get() >= 0);
    // A reset leaves no port in TIME_WAIT.
    const linger reset{1, 0};
    ::setsockopt(caller.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    gloo::transport::Pair& pair = *context.createPair(peer);
    auto& handler = dynamic_cast<tcp::Handler&>(pair);
    sockaddr_in port{};
    std::memcpy(&port, pair.address().bytes().data(), sizeof port);
    require_success(::connect(caller.get(), reinterpret_cast<const sockaddr*>(&port), sizeof port) == 0 ||
                    errno == EINPROGRESS);
    handler.handleEvents(EPOLLIN);
    if (const int accepted = other_end_of(caller); accepted >= 0) {
      device.unregisterDescriptor(accepted, &handler);
      redirect(device, pair, accepted, silence);
      return accepted;
    }
    pair.close();
  }
  throw Error("Gloo accepts no connection on loopback");
}

class GlooMessage final : public Message {
 public:
  GlooMessage(std::unique_ptr<gloo::transport::UnboundBuffer> buffer, int peer, int tag, bool is_outgoing)
      : buffer_(std::move(buffer)), is_outgoing_(is_outgoing) {
    is_outgoing ? buffer_->send(peer, tag) : buffer_->recv(peer, tag);
  }

  void wait() override { is_outgoing_ ? buffer_->waitSend(kGlooForever) : buffer_->waitRecv(kGlooForever); }
  void abort() override { is_outgoing_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); }

 private:
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  bool is_outgoing_;
};

}  // namespace

GlooContext::GlooContext(int index, int size)
    : device_(start_device()), context_(device_->createContext(index, size)) {
  context_->setTimeout(kGlooForever);
}

void GlooContext::attach(int peer, const Descriptor& socket, std::chrono::duration<double> timeout) {
  const auto set = [&](int level, int option, int value) {
    ::setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The kernel's probes tell a cut link from a peer that computes for minutes.
  constexpr double kLongestSeconds = 24 * 3600;
  const double seconds = std::min(timeout.count(), kLongestSeconds);
  const int between_probes = std::max(1, static_cast<int>(seconds / 4));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, between_probes);
  set(IPPROTO_TCP, TCP_KEEPINTVL, between_probes);
  // A second more, so that a peer that froze with full buffers is named by the coordinator first.
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>((seconds + 1) * 1000));
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  auto& device = dynamic_cast<tcp::Device&>(*device_);
  const auto make_pair = [&] {
    const int descriptor = make_idle_pair(device, *context_, peer);
    attached_.push_back(peer);
    redirect(device, *context_->getPair(peer), descriptor, socket);
  };
  DeviceTask::run(device, std::packaged_task<void()>(make_pair));
}

std::unique_ptr<Message> GlooContext::send(int peer, int tag, std::span<const std::byte> bytes) {
  return std::make_unique<GlooMessage>(
      context_->createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size()), peer, tag, true);
}

std::unique_ptr<Message> GlooContext::receive(int peer, int tag, std::span<std::byte> bytes) {
  return std::make_unique<GlooMessage>(context_->createUnboundBuffer(bytes.data(), bytes.size()), peer, tag,
                                       false);
}

void GlooContext::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  for (const int peer : std::exchange(attached_, {})) context_->getPair(peer)->close();
}

}  // namespace shoal::detail
