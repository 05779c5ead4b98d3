#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/roster.h"

namespace shoal::detail {

/// The rules of a process that is a job's coordinator or may become it, with no network and no clock. While
/// it has no Roster it is a *standby*. A standby sends callers on to the coordinator. It keeps those that
/// have lost theirs, and takes over once they are a majority of their group.
class Candidate {
 public:
  using Id = Roster::Id;

  /// With `founding`, it is the first coordinator.
  Candidate(Roster::Outbox& outbox, const std::optional<Roster::Options>& founding);

  // See Roster.
  void open(Id id);
  void hear(Id id, const wire::Report& report);
  void lose(Id id);
  void tick(double seconds);
  void note_pause(double seconds);

  /// Takes what this process's own client is told, and so learns where the coordinator is.
  void overhear(const wire::Notice& notice);
  /// The process is about to go.
  void step_down(const std::string& reason);

  [[nodiscard]] bool leads() const { return roster_.has_value(); }
  /// For the job's first address, if this process has taken over and its group has formed.
  [[nodiscard]] std::optional<wire::Hello> announcement() const;

 private:
  struct Caller {
    /// Its greeting, and what it has said since.
    std::vector<wire::Report> reports;
    double waited = 0;

    [[nodiscard]] const wire::Hello& hello() const { return reports.front().hello(); }
    /// 0 unless it has been in the job.
    [[nodiscard]] std::uint64_t generation() const { return hello().returning().succession().generation(); }
  };

  void hear_of_successor(const wire::Hello& hello);
  void drop_resigned_roster();
  void answer_callers();
  void dismiss(Id id, const wire::Notice& notice);
  /// What the roster has to start from, if there is a majority.
  [[nodiscard]] std::optional<Roster::Mandate> mandate() const;
  void take_over(const Roster::Mandate& mandate);

  Roster::Outbox& outbox_;
  std::optional<Roster> roster_;
  bool is_successor_ = false;
  std::map<Id, Caller> callers_;
  /// How long there has been a majority.
  double majority_for_ = 0;

  // What this process's own client knows. The address is empty while it has no coordinator.
  std::string coordinator_;
  wire::Succession succession_;
  std::optional<wire::Ended> ended_;
};

}  // namespace shoal::detail
