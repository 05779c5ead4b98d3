#pragma once

#include <functional>
#include <memory>

#include <membership.pb.h>

#include "cluster/address.h"
#include "shoal/distributed.h"

namespace shoal::detail {

/// A worker's or a launcher's connection to the coordinator. It sends the heartbeats from a thread of its
/// own, however long the caller computes, and says goodbye when it is destroyed.
class MembershipClient {
 public:
  /// Called on another thread, one notice at a time. A connection that is refused or lost gives an `ended`.
  using Listener = std::function<void(const wire::Notice&)>;

  /// Waits within `limit` for the coordinator to be there.
  MembershipClient(const NetworkAddress& address, const distributed::Security& security, wire::Hello hello,
                   Listener listener, const WaitLimit& limit, const Log& log);
  MembershipClient(const MembershipClient&) = delete;
  MembershipClient& operator=(const MembershipClient&) = delete;
  ~MembershipClient();

  /// Safe on any thread. It does nothing once the connection is gone.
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
