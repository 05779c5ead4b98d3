#include "cluster/candidate.h"

#include <algorithm>
#include <ranges>

namespace shoal::detail {
namespace {

/// After a majority, for the rest to arrive. Those who come later are newcomers.
constexpr double kSecondsForTheRest = 0.2;

wire::Notice moved_to(const std::string& address) {
  wire::Notice notice;
  notice.set_moved(address);
  return notice;
}

}  // namespace

Candidate::Candidate(Roster::Outbox& outbox, const std::optional<Roster::Options>& founding)
    : outbox_(outbox) {
  if (founding) roster_.emplace(outbox_, *founding);
}

void Candidate::open(Id id) {
  if (roster_) return roster_->open(id);
  callers_.try_emplace(id);
}

void Candidate::lose(Id id) {
  if (roster_) {
    roster_->lose(id);
    return drop_resigned_roster();
  }
  callers_.erase(id);
  outbox_.close(id);
}

void Candidate::hear(Id id, const wire::Report& report) {
  if (report.hello().has_successor()) {
    lose(id);
    return hear_of_successor(report.hello());
  }
  if (roster_) {
    roster_->hear(id, report);
    return drop_resigned_roster();
  }
  const auto found = callers_.find(id);
  if (found == callers_.end()) return;
  if (report.has_goodbye() || report.has_hello() != found->second.reports.empty()) return lose(id);
  if (report.has_heartbeat()) {
    wire::Notice answer;
    answer.mutable_heartbeat();
    return outbox_.send(id, answer);
  }
  found->second.reports.push_back(report);
  answer_callers();
}

void Candidate::tick(double seconds) {
  if (roster_) {
    roster_->tick(seconds);
    return drop_resigned_roster();
  }
  for (auto& [id, caller] : callers_) caller.waited += seconds;
  const std::optional<Roster::Mandate> given = mandate();
  majority_for_ = given ? majority_for_ + seconds : 0;
  if (!given) return answer_callers();
  // Each counts a silence from its own last heartbeat.
  if (majority_for_ > kSecondsForTheRest + (given->was_silent ? kLongestHeartbeatPause : 0))
    take_over(*given);
}

void Candidate::note_pause(double seconds) {
  if (roster_) roster_->note_pause(seconds);
}

void Candidate::overhear(const wire::Notice& notice) {
  if (notice.has_welcome()) coordinator_ = notice.welcome().coordinator();
  if (notice.has_succession()) succession_ = notice.succession();
  if (notice.has_coordinator_lost() || notice.has_evicted()) coordinator_.clear();
  if (notice.ended().connection_closed()) coordinator_.clear();
  if (!ended_ && (notice.ended().vacant() || notice.ended().connection_closed())) ended_ = notice.ended();
  answer_callers();
}

void Candidate::step_down(const std::string& reason) {
  if (roster_) roster_->step_down(reason);
  roster_.reset();
  wire::Notice notice;
  notice.mutable_resigned()->set_reason(reason);
  while (!callers_.empty()) dismiss(callers_.begin()->first, notice);
}

std::optional<wire::Hello> Candidate::announcement() const {
  if (!roster_ || !is_successor_ || roster_->has_ended() || coordinator_.empty()) return std::nullopt;
  wire::Hello hello;
  hello.set_version(job_version());
  hello.set_job(succession_.job());
  hello.set_workers(succession_.founders());
  hello.set_successor(coordinator_);
  return hello;
}

void Candidate::hear_of_successor(const wire::Hello& hello) {
  if (roster_ && !roster_->give_way_to(hello, moved_to(hello.successor()))) return;
  roster_.reset();
  coordinator_ = hello.successor();
  answer_callers();
}

void Candidate::drop_resigned_roster() {
  if (!roster_->has_resigned()) return;
  roster_.reset();
  coordinator_.clear();
}

void Candidate::answer_callers() {
  std::vector<std::pair<Id, wire::Notice>> answers;
  for (const auto& [id, caller] : callers_) {
    if (caller.reports.empty()) continue;
    const bool has_lost_one = caller.generation() > 0;
    const bool is_overdue =
        has_lost_one && majority_for_ == 0 && caller.waited > 2 * patience_with_standbys(caller.hello());
    // A caller of this process's own generation may only be the first to notice that the coordinator is lost.
    if (!coordinator_.empty() &&
        (!has_lost_one || is_overdue || caller.generation() < succession_.generation())) {
      answers.emplace_back(id, moved_to(coordinator_));
    } else if (ended_ && (ended_->vacant() || !has_lost_one)) {
      *answers.emplace_back(id, wire::Notice()).second.mutable_ended() = *ended_;
    } else if (is_overdue) {
      answers.emplace_back(id, wire::Notice()).second.set_no_majority(true);
    }
  }
  for (const auto& [id, notice] : answers) dismiss(id, notice);
}

void Candidate::dismiss(Id id, const wire::Notice& notice) {
  outbox_.send(id, notice);
  lose(id);
}

std::optional<Roster::Mandate> Candidate::mandate() const {
  const auto returns_of = [](const auto& entry) -> const wire::Return& {
    return entry.second.hello().returning();
  };
  auto returns = callers_ |
                 std::views::filter([](const auto& entry) { return !entry.second.reports.empty(); }) |
                 std::views::transform(returns_of);
  // A later group has outvoted all earlier ones.
  std::uint64_t generation = succession_.generation();
  for (const wire::Return& one : returns) generation = std::max(generation, one.succession().generation());
  std::optional<Roster::Mandate> mandate;
  HostCounts ended;
  for (const wire::Return& one : returns) {
    const wire::Succession& succession = one.succession();
    if (succession.generation() != generation || !succession.has_index()) continue;
    if (!mandate) mandate = {succession, Electorate(succession), {}, one.reason(), one.was_silent()};
    ++mandate->voters[succession.host()];
    for (const auto& [host, count] : one.ended_by_host()) ended[host] = std::max(ended[host], count);
  }
  if (!mandate) return std::nullopt;
  mandate->electorate.strike_off(ended);
  return mandate->electorate.is_majority(mandate->voters) ? mandate : std::nullopt;
}

void Candidate::take_over(const Roster::Mandate& mandate) {
  const std::map<Id, Caller> callers = std::exchange(callers_, {});
  majority_for_ = 0;
  is_successor_ = true;
  roster_.emplace(outbox_, mandate);
  for (const auto& [id, caller] : callers) {
    roster_->open(id);
    if (!caller.reports.empty()) roster_->hear(id, caller.reports.front());
  }
  roster_->close_the_vote();
  for (const auto& [id, caller] : callers) {
    for (const wire::Report& report : caller.reports | std::views::drop(1)) roster_->hear(id, report);
  }
  drop_resigned_roster();
}

}  // namespace shoal::detail
