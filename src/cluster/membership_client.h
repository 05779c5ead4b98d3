#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include <membership.pb.h>

#include "cluster/address.h"
#include "shoal/distributed.h"

namespace shoal::detail {

/// After this long, the log says what a wait for other processes is for.
inline constexpr std::chrono::seconds kQuietWait{2};

/// A worker's or a launcher's connection to the coordinator, whichever process that is. It sends the
/// heartbeats from a thread of its own, however long the caller computes, and says goodbye when it is
/// destroyed.
class MembershipClient {
 public:
  struct Options {
    /// The job's first coordinator.
    NetworkAddress address;
    distributed::Security security;
    Log log;
    /// The numeric address of a standby to ask in its place.
    std::string entry{};
    /// For the log of a wait: why this process expects others. It starts with a space.
    std::string why{};
  };

  /// Called on another thread, one notice at a time. After an eviction or a lost coordinator, the client
  /// attends anew, and what was sent before the next `welcome` may be lost. The last notice is an `ended`.
  using Listener = std::function<void(const wire::Notice&)>;

  /// Waits within `limit` for the coordinator to be there.
  MembershipClient(Options options, wire::Hello hello, Listener listener, const WaitLimit& limit);
  MembershipClient(const MembershipClient&) = delete;
  MembershipClient& operator=(const MembershipClient&) = delete;
  ~MembershipClient();

  /// Safe on any thread. It does nothing while there is no connection.
  void send(const wire::Report& report);

 private:
  class State;
  std::unique_ptr<State> state_;
};

inline std::vector<std::string> addresses_in(const wire::Servers& servers) {
  return {servers.addresses().begin(), servers.addresses().end()};
}

/// Throws JobEnded, or InvalidArgument for bad input.
[[noreturn]] void throw_ended(const wire::Ended& ended);

}  // namespace shoal::detail
