#pragma once

#include <memory>
#include <string>

#include "cluster/address.h"
#include "cluster/roster.h"
#include "shoal/distributed.h"

namespace shoal::detail {

/// The coordinator of a job: a Roster behind gRPC.
class MembershipServer {
 public:
  /// Null if this host cannot listen at `address`. Its port is set if it was 0.
  static std::unique_ptr<MembershipServer> start(NetworkAddress& address,
                                                 const distributed::Security& security,
                                                 const Roster::Options& options);

  MembershipServer() = default;
  MembershipServer(const MembershipServer&) = delete;
  MembershipServer& operator=(const MembershipServer&) = delete;
  virtual ~MembershipServer() = default;

  /// Tells everyone that the job is over, before the server goes.
  virtual void end(const std::string& reason) = 0;
};

}  // namespace shoal::detail
