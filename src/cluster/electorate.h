#pragma once

#include <algorithm>
#include <map>
#include <string>

#include <membership.pb.h>

namespace shoal::detail {

/// How many workers each host has of some set.
using HostCounts = std::map<std::string, int>;

/// The members of one group, who alone may give the job another coordinator.
class Electorate {
 public:
  explicit Electorate(const wire::Succession& succession)
      : members_(succession.members_by_host().begin(), succession.members_by_host().end()) {}

  /// For members that are known to have ended, so that they cannot be on any side.
  void strike_off(const HostCounts& ended) {
    members_ = others_than(ended);
    std::erase_if(members_, [](const auto& host) { return host.second <= 0; });
  }

  /// Whether these are more than half of the members on more than half of the hosts. Two sets with no member
  /// in common never both are.
  [[nodiscard]] bool is_majority(const HostCounts& some) const {
    const auto carries = [&](const auto& host) {
      const auto found = members_.find(host.first);
      return found != members_.end() && 2 * host.second > found->second;
    };
    return 2 * std::ranges::count_if(some, carries) > std::ssize(members_);
  }

  /// The members that are not among `some`.
  [[nodiscard]] HostCounts others_than(const HostCounts& some) const {
    HostCounts others = members_;
    for (const auto& [host, count] : some) others[host] -= count;
    return others;
  }

 private:
  HostCounts members_;
};

}  // namespace shoal::detail
