#include "comm/keepalive.h"

#include <algorithm>
#include <filesystem>
#include <string_view>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace shoal::detail {
namespace {

/// Whether the end of `socket` that `ask` gives is one of `addresses`.
bool is_among(std::span<const std::string> addresses, int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage end{};
  socklen_t length = sizeof end;
  if (ask(socket, reinterpret_cast<sockaddr*>(&end), &length) != 0) return false;
  const std::string_view bytes(reinterpret_cast<const char*>(&end), length);
  return std::ranges::any_of(addresses,
                             [&](const std::string& address) { return address.starts_with(bytes); });
}

}  // namespace

void keep_alive(std::span<const std::string> own, std::span<const std::string> peers,
                std::chrono::duration<double> timeout) {
  constexpr double kLongestSeconds = 24 * 3600;
  const double seconds = std::min(timeout.count(), kLongestSeconds);
  const int between_probes = std::max(1, static_cast<int>(seconds / 4));
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int socket = std::stoi(entry.path().filename());
    if (!is_among(own, socket, getsockname) && !is_among(peers, socket, getpeername)) continue;
    const auto set = [&](int level, int option, int value) {
      setsockopt(socket, level, option, &value, sizeof value);
    };
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, between_probes);
    set(IPPROTO_TCP, TCP_KEEPINTVL, between_probes);
    // A second more, so that a peer that froze with full buffers is named by the coordinator first.
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>((seconds + 1) * 1000));
  }
}

}  // namespace shoal::detail
