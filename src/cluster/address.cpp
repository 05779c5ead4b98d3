#include "cluster/address.h"

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <memory>

#include <netdb.h>
#include <sys/socket.h>

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/fail.h"

namespace shoal::detail {
namespace {

using Candidates = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Candidates look_up(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0)
    fail("cannot find the host \"{}\": {}. Check the address.", host, gai_strerror(error));
  return {found, freeaddrinfo};
}

std::string numeric_host(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string with_port(const std::string& host, int port) {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

}  // namespace

NetworkAddress NetworkAddress::parse(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::uint16_t port = 0;
  const char* const end = text.data() + text.size();
  if (colon == std::string_view::npos || colon == 0 || text.find_first_of(", /") != std::string_view::npos ||
      std::from_chars(text.data() + colon + 1, end, port) != std::from_chars_result{end, {}}) {
    fail("the address is \"{}\". Write it as HOST:PORT, with a port up to 65535.", text);
  }
  std::string host(text.substr(0, colon));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return {std::move(host), {}, port};
}

NetworkAddress NetworkAddress::resolve(std::string_view text) {
  auto [host, unresolved, port] = parse(text);
  const Candidates candidates = look_up(host, port);
  // Hosts order the two families differently, and all have to choose alike.
  const addrinfo* chosen = candidates.get();
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = candidates.get();
  std::string numeric = numeric_host(chosen->ai_addr, chosen->ai_addrlen);
  if (numeric == "0.0.0.0" || numeric == "::")
    fail("the address is \"{}\", which names no host. Give one that all workers reach.", text);
  return {std::move(host), std::move(numeric), port};
}

std::string NetworkAddress::text() const { return with_port(host, port); }
std::string NetworkAddress::numeric_text() const { return with_port(numeric, port); }

std::string NetworkAddress::local_end() const {
  if (std::string chosen = environment("SHOAL_ADDRESS"); !chosen.empty()) return chosen;
  // Connecting a datagram socket chooses the route, and sends nothing.
  const Candidates target = look_up(numeric, port);
  const Descriptor probe(::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage local{};
  socklen_t length = sizeof local;
  if (::connect(probe.get(), target->ai_addr, target->ai_addrlen) != 0 ||
      ::getsockname(probe.get(), reinterpret_cast<sockaddr*>(&local), &length) != 0) {
    fail<Error>("cannot reach {}: {}. Check the address and this host's routes.", text(),
                std::strerror(errno));
  }
  return numeric_host(reinterpret_cast<const sockaddr*>(&local), length);
}

}  // namespace shoal::detail
