#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "shoal/cancellation.h"
#include "shoal/processes.h"
#include "shoal/run.h"

namespace shoal::detail {

class Job;

/// State of which every process of a job keeps a whole copy, and changes it only after a complete exchange.
class Replica {
 public:
  virtual ~Replica() = default;

  /// Called in each new group before the copies are compared, and may make collectives. `founding` says that
  /// no member has been in step with another yet.
  virtual void prepare(bool /*founding*/) {}
  /// Grows with every change.
  [[nodiscard]] virtual std::int64_t version() const = 0;
  [[nodiscard]] virtual Weights save() const = 0;
  virtual void load(Weights state) = 0;
  /// Whether copies of one version may differ, so that a new group has to settle on one.
  [[nodiscard]] virtual bool drifts() const { return false; }
  /// Whether each process holds only a part. A new group then calls `deal_out`, and never `save` or `load`.
  [[nodiscard]] virtual bool is_split() const { return false; }
  virtual void deal_out(bool /*founding*/) {}
  /// Called once all copies are equal.
  virtual void settle(bool /*founding*/) {}
  /// For the log: "step 12".
  [[nodiscard]] virtual std::string position() const = 0;
};

/// Keeps the copies of a Replica equal while processes come and go. After a loss the survivors form a new
/// group, and those that are behind copy from one that is ahead. In a process that runs alone it does
/// nothing.
class Lockstep {
 public:
  /// What one process says between two rounds.
  struct Vote {
    int rank = 0;
    /// Bits whose meaning is the caller's.
    unsigned requests = 0;
    /// Since its last vote.
    double seconds = 0, seconds_waited = 0;
  };

  /// `agreed` is what all processes must have in common.
  Lockstep(Replica& replica, Metadata agreed, Log log, WaitLimit wait);

  /// Returns once this process is in step with the group. Throws if `agreed` differs.
  void synchronize();

  /// Runs `round`, unless a new group has to be formed first. So the caller loops until the replica is where
  /// it should be: it may have got there without this process's round, or not at all. Gives whether `round`
  /// ended.
  bool attempt(FunctionRef<void()> round);

  /// From a round: everyone's vote, by index. Empty if a newcomer is to be taken in, and then the round has
  /// to return. A split replica takes in none here. No process gets two votes ahead of another.
  std::vector<Vote> poll(const std::string& occasion, unsigned requests, bool admits = true);

  /// `poll` in two halves, for a round whose next meeting carries the vote. `count_votes` takes in no
  /// newcomer, but shows that one waits by a request of its own.
  void cast_vote(const std::string& occasion, unsigned requests);
  std::vector<Vote> count_votes();

  /// From a round in which all copies of `arrays` should be equal. If a majority's are, the others are named
  /// and take their state: it then gives false, and the round has to return. Throws if there is no majority.
  bool compare_copies(const NamedArrays& arrays);

  /// Ends the last round, after a vote. No process gets past it if process 0 is lost first, so that the
  /// program always has a process 0 to use the results.
  void finish();

  /// For the occasion of a vote, which then fails unless all copies of `arrays` are equal. It is empty where
  /// there are no copies to compare.
  [[nodiscard]] std::string checksum_of_copies(const NamedArrays& arrays) const;

  // Over the whole job.
  [[nodiscard]] std::int64_t recoveries() const { return recoveries_; }
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }

 private:
  enum class Membership : std::uint8_t { in_step, out_of_step, without_group };

  Note own_vote(unsigned requests, bool admits);
  std::vector<Vote> votes_in(const std::vector<Note>& notes);
  /// False if the group has to change again.
  bool try_to_synchronize();
  void equalize(bool founding, const std::vector<bool>& fresh);
  void note_loss(const WorkerLost& loss);

  Job* job_;
  Replica& replica_;
  Metadata agreed_;
  Log log_;
  WaitLimit wait_;
  Membership membership_;
  /// Its copy does not count: it is new, or was found to differ.
  bool fresh_ = true;
  /// The same group gets in step again after such a finding.
  bool is_mending_ = false;
  /// Why the last group failed, until the next is in step.
  std::string loss_;
  std::int64_t recoveries_ = 0, bytes_sent_ = 0;
  TrafficCounters voted_traffic_ = traffic_counters();
  std::chrono::steady_clock::time_point voted_at_ = std::chrono::steady_clock::now();
};

/// Ends a warning that a run has moved between devices of these two descriptions: "may round differently".
std::string effect_on_rounding(const std::string& one, const std::string& other);

/// The union of all requests.
unsigned all_requests(const std::vector<Lockstep::Vote>& votes);

}  // namespace shoal::detail
