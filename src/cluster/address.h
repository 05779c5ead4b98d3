#pragma once

#include <string>
#include <string_view>

namespace shoal::detail {

/// A host and a port, resolved once.
struct NetworkAddress {
  /// Takes "host:port" or "[IPv6]:port". Throws if it is malformed or the host is unknown.
  static NetworkAddress resolve(std::string_view text);
  /// The same without looking the host up, so that `numeric` is empty.
  static NetworkAddress parse(std::string_view text);

  /// As it was given, which is the name in a certificate.
  std::string host;
  std::string numeric{};
  int port = 0;

  [[nodiscard]] bool is_ipv6() const { return numeric.find(':') != std::string::npos; }
  [[nodiscard]] bool is_loopback() const { return numeric.starts_with("127.") || numeric == "::1"; }
  /// Whether a name that other hosts may know stands for loopback here, as Debian's own name does for
  /// 127.0.1.1.
  [[nodiscard]] bool is_own_host_name() const {
    return is_loopback() && host != numeric && host != "localhost";
  }
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string numeric_text() const;
  /// The address at which its host can reach this one: SHOAL_ADDRESS, or else that of the route to it.
  [[nodiscard]] std::string local_end() const;
};

}  // namespace shoal::detail
