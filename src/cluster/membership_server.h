#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "cluster/address.h"
#include "cluster/roster.h"
#include "shoal/distributed.h"

namespace shoal::detail {

/// A successor makes itself known within this time to a server that starts at the job's first address.
inline constexpr std::chrono::milliseconds kWordOfSuccessor{1200};

/// The coordinator of a job, or a standby: a Candidate behind gRPC. Safe on any thread.
class MembershipServer {
 public:
  /// The first coordinator. Null if this host cannot listen at `address`. Its port is set if it was 0.
  static std::unique_ptr<MembershipServer> start(NetworkAddress& address,
                                                 const distributed::Security& security,
                                                 const Roster::Options& options);
  /// On a free port, for the job whose first coordinator is at `first`. Null if TLS is on and this process
  /// has no certificate.
  static std::unique_ptr<MembershipServer> stand_by(const NetworkAddress& first,
                                                    const distributed::Security& security);

  MembershipServer() = default;
  MembershipServer(const MembershipServer&) = delete;
  MembershipServer& operator=(const MembershipServer&) = delete;
  virtual ~MembershipServer() = default;

  /// Where this host reaches it.
  [[nodiscard]] virtual const NetworkAddress& address() const = 0;
  // See Candidate.
  [[nodiscard]] virtual bool leads() const = 0;
  virtual void overhear(const wire::Notice& notice) = 0;
  virtual void step_down(const std::string& reason) = 0;
};

}  // namespace shoal::detail
