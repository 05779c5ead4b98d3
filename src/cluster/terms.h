#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/function_ref.h"
#include "cluster/electorate.h"

namespace shoal::detail {

/// The groups that could still choose a successor, with the members that their coordinator has lost touch
/// with.
class Terms {
 public:
  /// A member of the groups from `first` to `last` that has gone without a word.
  struct Absentee {
    std::string host;
    /// Its rank and its restarts.
    std::pair<int, int> name;
    std::uint64_t first, last;
    /// For how long it has been missing.
    double seconds = 0;
  };

  /// `doubtful` are the members that may be alive and out of reach.
  void begin(std::uint64_t generation, Electorate electorate, HostCounts doubtful = {});
  /// Once all members of that group have confirmed it.
  void end_before(std::uint64_t generation);

  /// It may be with another coordinator.
  void doubt(const Absentee& member);
  /// Its connection has broken. It is doubtful unless it is soon explained, since a firewall may be the
  /// cause.
  void miss(Absentee member) { missing_.push_back(std::move(member)); }
  /// Forgets the missing members that have died.
  void explain(FunctionRef<bool(const Absentee&)> has_died) { std::erase_if(missing_, has_died); }
  /// Doubts those that have been missing for more than `patience` seconds.
  void tick(double seconds, double patience);

  /// Whether the doubtful are a majority of some group.
  [[nodiscard]] bool has_lost_majority() const { return is_majority_with({}); }
  /// Whether they would be with the missing.
  [[nodiscard]] bool may_lose_majority() const { return is_majority_with(missing_); }

 private:
  struct Term {
    std::uint64_t generation;
    Electorate electorate;
    HostCounts doubtful;

    void doubt(const Absentee& member) {
      if (member.first <= generation && generation <= member.last) ++doubtful[member.host];
    }
  };

  [[nodiscard]] bool is_majority_with(const std::vector<Absentee>& more) const;

  std::vector<Term> terms_;
  std::vector<Absentee> missing_;
};

}  // namespace shoal::detail
