#pragma once

#include <optional>
#include <string>

#include "cluster/child.h"
#include "serve/placed_members.h"

namespace shoal::detail {

/// One member in another process: the server of its site, or else one that lives as long as this object.
/// The thread that makes it has to outlive it, since such a process ends with that thread.
class MemberHost {
 public:
  /// Returns once the member is ready.
  MemberHost(const serve::Member& member, const serve::Site& site, int threads,
             const serve::EnsembleOptions& options, const WaitLimit& limit);

  Array operator()(const Array& inputs, const WaitLimit& limit) const {
    return graph_(inputs, limit).outputs;
  }
  /// Passes on what its process has logged, and throws TaskLost if that has ended.
  void check();

 private:
  serve::Site start(const std::string& name, int threads, const serve::EnsembleOptions& options,
                    const WaitLimit& limit);

  distributed::Security security_;
  std::string printed_;
  std::optional<Child> process_;
  PlacedMembers graph_;
};

}  // namespace shoal::detail
