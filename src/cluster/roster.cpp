#include "cluster/roster.h"

#include <algorithm>
#include <limits>
#include <random>

#include <fmt/core.h>

#include "cluster/address.h"
#include "comm/exchange_plan.h"

namespace shoal::detail {
namespace {

constexpr double kSecondsToSayHello = 10;
/// What was sent before a connection broke has arrived by then.
constexpr double kSecondsInFlight = 0.2;
constexpr double kSuccessorsGrace = 3;
constexpr int kMostNamedRanks = 8;
constexpr int kMostStandbysOfHost = 3;
/// In the place of a member that has not come to a successor.
constexpr Roster::Id kAbsent = std::numeric_limits<Roster::Id>::max();
constexpr const char* kAllGone = "the job is over: all its workers are gone";

wire::Notice notice_of(const wire::Ended& ended) {
  wire::Notice notice;
  *notice.mutable_ended() = ended;
  return notice;
}

bool is_loopback(const std::string& host) { return NetworkAddress{host, host}.is_loopback(); }

std::pair<int, int> key_of(const wire::WorkerName& name) { return {name.rank(), name.restarts()}; }

}  // namespace

std::string job_version() { return SHOAL_VERSION; }

Roster::Roster(Outbox& outbox, Options options)
    : outbox_(outbox),
      options_(std::move(options)),
      servers_(options_.servers),
      next_rank_(options_.workers),
      awaited_(options_.workers) {
  std::random_device random;
  job_id_ = fmt::format("{:08x}{:08x}", random(), random());
}

Roster::Roster(Outbox& outbox, const Mandate& mandate)
    : outbox_(outbox),
      options_{.workers = mandate.succession.founders(), .job = mandate.succession.job()},
      job_id_(mandate.succession.job_id()),
      servers_(mandate.succession.servers()),
      next_rank_(mandate.succession.next_rank()),
      min_workers_(mandate.succession.min_workers()),
      fixed_size_(mandate.succession.fixed_size()),
      generation_(mandate.succession.generation()),
      awaited_(0),
      working_(true),
      succession_(mandate.succession),

      seconds_of_grace_(kSuccessorsGrace),
      is_inherited_(true),
      is_voting_(true) {
  terms_.begin(generation_, mandate.electorate, mandate.electorate.others_than(mandate.voters));
  for (const auto& [host, count] : succession_.members_by_host())
    members_.resize(members_.size() + count, kAbsent);
  // The members know of it, and those who are about to end still need what was sent to them.
  broken_.emplace().set_reason(mandate.reason);
  broken_->set_orderly(true);
}

void Roster::close_the_vote() {
  is_voting_ = false;
  list_servers();
}

void Roster::open(Id id) { attendees_.try_emplace(id); }

void Roster::lose(Id id) { depart(id, Exit::vanished); }

void Roster::hear(Id id, const wire::Report& report) {
  const auto found = attendees_.find(id);
  if (found == attendees_.end()) return;
  Attendee& from = found->second;
  if (!from.hello) {
    return report.has_hello() ? greet(id, report.hello())
                              : refuse(id, "it did not start with a greeting", wire::Ended::BAD_INPUT);
  }
  from.silence = 0;
  const auto has_died = [&](const Terms::Absentee& member) {
    if (report.has_exited()) return key_of(report.exited().worker()) == member.name;
    return member.seconds >= kSecondsInFlight && from.doubt <= 0 && host_of(from) == member.host;
  };
  terms_.explain(has_died);
  if (report.has_heartbeat()) {
    answer_heartbeat(id);
  } else if (report.has_goodbye()) {
    depart(id, Exit::left);
  } else if (report.has_exited() && !from.is_worker()) {
    note_exit(id, report.exited());
  } else if (report.has_needs_all() && from.is_worker()) {
    from.needs_all = true;
    if (from.index) insist_on_size();
  } else if (report.has_supply() && !from.is_worker()) {
    from.supply = report.supply();
    try_to_form();
  } else if (report.has_finished() && from.index && report.finished() == generation_) {
    finishers_.insert(id);
    if (finishers_.size() == members_.size()) finish();
  } else if (report.has_working() && from.index) {
    finished_ = false;
    set_working(true);
  } else if (report.has_ready() && from.is_worker()) {
    wait_for_group(id, report.ready());
  } else if (report.has_address() && from.index && report.address().generation() == generation_) {
    forward(from, report.address());
  } else if (report.has_broken() && from.index && report.broken().generation() == generation_) {
    from.broke_group = from.broke_group || !broken_;
    break_group(report.broken().reason(), /*orderly=*/false);
  }
}

void Roster::answer_heartbeat(Id id) {
  wire::Notice notice;
  wire::Heartbeat& answer = *notice.mutable_heartbeat();
  answer.set_waiting(static_cast<int>(ready_.size()));
  const int places = !ready_.contains(id) ? 0
                     : generation_ == 0   ? options_.workers
                                          : static_cast<int>(members_.size());
  for (int place = 0; place < places && answer.awaited_size() < kMostNamedRanks; ++place) {
    if (generation_ == 0) {
      const auto start = workers_by_name_.lower_bound({place, 0});
      if (start == workers_by_name_.end() || start->first.first != place) answer.add_awaited(place);
    } else if (const Id member = members_[place]; attendees_.contains(member) && !ready_.contains(member)) {
      answer.add_awaited(attendees_[member].rank());
    }
  }
  outbox_.send(id, notice);
}

void Roster::tick(double seconds) {
  std::vector<Id> silent;
  for (auto& [id, attendee] : attendees_) {
    attendee.silence += seconds;
    const double timeout = attendee.hello ? attendee.hello->timeout_seconds() : kSecondsToSayHello;
    attendee.doubt = 2 * attendee.silence >= timeout ? timeout : attendee.doubt - seconds;
    // A launcher stays to hear what has become of its workers.
    const bool is_launcher = attendee.hello && !attendee.is_worker() && !attendee.is_server();
    if (attendee.silence > (is_launcher ? 2 : 1) * timeout) silent.push_back(id);
  }
  for (const Id id : silent) depart(id, Exit::froze);
  seconds_of_grace_ -= seconds;
  terms_.tick(seconds, 2 * kLongestHeartbeatPause);
  resign_if_outvoted();
  if (std::exchange(is_put_off_, false)) try_to_form();
}

void Roster::note_pause(double seconds) {
  for (auto& [id, attendee] : attendees_) {
    if (attendee.hello && 2 * (attendee.silence + seconds) >= attendee.hello->timeout_seconds())
      attendee.doubt = attendee.hello->timeout_seconds();
  }
}

void Roster::step_down(const std::string& reason) {
  if (working_ && remaining_ > 0 && !ended_ && !succession_.standbys().empty())
    return resign(reason, /*leaves=*/true);
  end(reason, wire::Ended::ORDERLY);
}

bool Roster::give_way_to(const wire::Hello& successor, const wire::Notice& notice) {
  const bool expects_the_same = options_.workers == (options_.nodes == 0 ? successor.workers() : 0);
  if (generation_ > 0 || ended_ || !expects_the_same || successor.job() != options_.job ||
      successor.version() != job_version())
    return false;
  hang_up_on_all(notice);
  return true;
}

void Roster::resign(const std::string& reason, bool leaves) {
  wire::Notice notice;
  notice.mutable_resigned()->set_reason(reason);
  notice.mutable_resigned()->set_leaves(leaves);
  notice.mutable_resigned()->mutable_ended_by_host()->insert(ended_members_.begin(), ended_members_.end());
  hang_up_on_all(notice);
  has_resigned_ = true;
}

void Roster::hang_up_on_all(const wire::Notice& notice) {
  for (const auto& [id, attendee] : std::exchange(attendees_, {})) {
    outbox_.send(id, notice);
    outbox_.close(id);
  }
}

void Roster::end(const std::string& reason, wire::Ended::Cause cause) {
  if (ended_) return;
  ended_.emplace().set_reason(reason);
  ended_->set_cause(cause);
  ended_->set_vacant(generation_ > 0 && remaining_ == 0);
  for (const auto& [id, attendee] : attendees_) {
    if (attendee.hello) outbox_.send(id, notice_of(*ended_));
  }
}

std::string Roster::objection_to(const wire::Hello& hello) const {
  const std::string who = hello.has_worker()   ? fmt::format("rank {}", hello.worker().rank())
                          : hello.has_server() ? fmt::format("parameter server {}", hello.server().index())
                                               : "a launcher";
  if (hello.version() != job_version()) {
    return fmt::format("{} runs Shoal {}, but the coordinator runs {}. Use one version on all hosts", who,
                       hello.version(), job_version());
  }
  if (hello.has_server()) {
    if (hello.server().index() >= 0 && hello.server().index() < std::ssize(servers_)) return "";
    return fmt::format("{} is not among the job's {}. Give all the same cluster", who, servers_.size());
  }
  if (!hello.has_worker()) {
    if (!hello.returning().succession().job_id().empty()) return "";
    if (hello.servers() < 0 || hello.servers() > kMostServers ||
        (hello.servers() > 0 && options_.workers > 0))
      return "parameter servers cannot join a job that has begun. Start them with it, and leave --ps out "
             "here";
    if (options_.nodes == 0 || hello.nodes() == 0 || hello.nodes() == options_.nodes) return "";
    return fmt::format(
        "{} expects {} nodes, but the coordinator expects {}. Pass the same --nodes on all hosts", who,
        hello.nodes(), options_.nodes);
  }
  if (generation_ > 0) return "";
  if (options_.nodes == 0 && hello.workers() != options_.workers) {
    return fmt::format("{} expects {} workers, but rank 0 expects {}. Give all the same number", who,
                       hello.workers(), options_.workers);
  }
  if (workers_by_name_.contains(key_of(hello.worker())))
    return fmt::format("two workers have {}. Give each its own", who);
  return "";
}

void Roster::greet(Id id, const wire::Hello& hello) {
  if (!hello.job().empty() && !options_.job.empty() && hello.job() != options_.job) {
    return refuse(id,
                  "the coordinator at this port belongs to another job. Set SHOAL_COORDINATOR to a free one",
                  wire::Ended::BAD_INPUT);
  }
  const wire::Succession& known = hello.returning().succession();
  if (!known.job_id().empty() && known.job_id() != job_id_) {
    wire::Notice notice;
    notice.mutable_resigned()->set_reason("another job has the coordinator's address");
    outbox_.send(id, notice);
    attendees_.erase(id);
    return outbox_.close(id);
  }
  if (ended_) return refuse(id, ended_->reason(), std::max(ended_->cause(), wire::Ended::FAILURE));
  if (const std::string objection = objection_to(hello); !objection.empty()) {
    refuse(id, objection, wire::Ended::BAD_INPUT);
    // The others would wait for it in vain.
    if (generation_ == 0) end(objection, wire::Ended::BAD_INPUT);
    return;
  }
  attendees_[id].hello = hello;
  if (generation_ == 0) min_workers_ = std::max(min_workers_, hello.min_workers());
  if (first_host_.empty() && !is_loopback(hello.first_host())) first_host_ = hello.first_host();
  if (is_voting_ && known.generation() == generation_ && known.has_index() && known.index() >= 0 &&
      known.index() < std::ssize(members_)) {
    members_[known.index()] = id;
    attendees_[id].index = known.index();
    attendees_[id].member_since = generation_;
    awaited_ = ++remaining_;
  }
  if (generation_ > 0) tell_succession(id);
  if (hello.has_server()) return admit_server(id);
  if (!hello.has_worker()) return admit_launcher(id);
  // A new start of a worker may be heard of before the end of the last.
  const auto last = workers_by_name_.find({hello.worker().rank(), hello.worker().restarts() - 1});
  if (last != workers_by_name_.end()) depart(last->second, Exit::died);
  workers_by_name_[key_of(hello.worker())] = id;
  // The last coordinator may have dealt ranks since its last group.
  if (generation_ > 0) next_rank_ = std::max(next_rank_, hello.worker().rank() + 1);
  wire::Notice notice;
  *notice.mutable_arrival() = hello.worker();
  tell_launchers(notice);
  list_servers(id);
  welcome(id, hello.worker().rank());
}

void Roster::refuse(Id id, const std::string& reason, wire::Ended::Cause cause) {
  wire::Ended ended;
  ended.set_reason(reason);
  ended.set_cause(cause);
  outbox_.send(id, notice_of(ended));
  attendees_.erase(id);
  outbox_.close(id);
}

void Roster::admit_launcher(Id id) {
  launchers_.push_back(id);
  attendees_[id].supply.set_workers(attendees_[id].hello->workers());
  wire::Notice notice;
  notice.set_needs_all(true);
  if (fixed_size_) outbox_.send(id, notice);
  notice.set_working(true);
  if (working_) outbox_.send(id, notice);
  if (!attendees_[id].hello->returning().succession().job_id().empty()) {
    welcome(id, options_.workers);
    for (const auto& [name, worker] : workers_by_name_) {
      *notice.mutable_arrival() = attendees_[worker].hello->worker();
      if (attendees_[worker].hello->host() == attendees_[id].hello->host()) outbox_.send(id, notice);
    }
    return;
  }
  const auto deal_ranks = [&](Id launcher) {
    const wire::Hello& hello = *attendees_[launcher].hello;
    welcome(launcher, std::exchange(next_rank_, next_rank_ + hello.workers()),
            static_cast<int>(servers_.size()));
    servers_.resize(servers_.size() + hello.servers());
  };
  if (options_.workers > 0) return deal_ranks(id);
  if (std::ssize(launchers_) < options_.nodes) return;
  for (const Id launcher : launchers_) options_.workers += attendees_[launcher].hello->workers();
  if (options_.workers == 0)
    return end("no host starts a worker. Pass -n 1 or more on one", wire::Ended::BAD_INPUT);
  awaited_ = options_.workers;
  std::ranges::for_each(launchers_, deal_ranks);
}

void Roster::admit_server(Id id) {
  const int index = attendees_[id].hello->server().index();
  // A new start of a server may be heard of before the end of the last.
  if (servers_[index]) depart(*servers_[index], Exit::froze);
  servers_[index] = id;
  welcome(id, options_.workers);
  list_servers();
}

void Roster::list_servers(std::optional<Id> to) {
  if (servers_.empty() || is_voting_) return;
  wire::Notice notice;
  for (const std::optional<Id>& id : servers_)
    notice.mutable_servers()->add_addresses(id ? attendees_[*id].hello->server().address() : "");
  for (const auto& [id, attendee] : attendees_) {
    if (to.value_or(id) == id && attendee.hello && !attendee.is_server()) outbox_.send(id, notice);
  }
}

void Roster::welcome(Id id, int first_rank, int first_server) {
  wire::Notice notice;
  wire::Welcome& welcome = *notice.mutable_welcome();
  welcome.set_job_id(job_id_);
  welcome.set_workers(std::max(options_.workers, next_rank_));
  welcome.set_founder(generation_ == 0 && first_rank < options_.workers);
  welcome.set_founders(options_.workers);
  welcome.set_first_rank(first_rank);
  welcome.set_first_server(first_server);
  outbox_.send(id, notice);
}

void Roster::wait_for_group(Id id, const wire::Ready& ready) {
  Attendee& worker = attendees_[id];
  if (ready.founding() && generation_ > 0) return;
  // It may say so twice, since it cannot know what has reached a new coordinator.
  if (ended_ || (worker.index && ready.generation() < generation_ && !is_inherited_) ||
      !ready_.insert(id).second)
    return;
  if (is_inherited_ && worker.index) break_group(broken_->reason(), /*orderly=*/false);
  if (worker.index && ready.has_unreachable() && ready.unreachable() >= 0 &&
      ready.unreachable() < std::ssize(members_))
    worker.unreachable = ready.unreachable();
  if (generation_ == 0 ? worker.rank() < options_.workers : worker.index.has_value()) --awaited_;
  try_to_form();
}

void Roster::forward(const Attendee& from, const wire::Address& address) {
  if (is_inherited_) return;
  if (--unconfirmed_ == 0) terms_.end_before(generation_);
  wire::Notice notice;
  *notice.mutable_address() = address;
  for (const int child : children_in_broadcast(*from.index, static_cast<int>(members_.size()))) {
    if (attendees_.contains(members_[child])) outbox_.send(members_[child], notice);
  }
}

void Roster::insist_on_size() {
  if (std::exchange(fixed_size_, true)) return;
  min_workers_ = static_cast<int>(members_.size());
  wire::Notice notice;
  notice.set_needs_all(true);
  tell_launchers(notice);
}

void Roster::set_working(bool working) {
  if (std::exchange(working_, working) == working) return;
  wire::Notice notice;
  notice.set_working(working);
  tell_launchers(notice);
}

void Roster::finish() {
  finishers_.clear();
  if (broken_) return;
  finished_ = true;
  set_working(false);
  wire::Notice notice;
  notice.set_finished(true);
  tell_members(notice);
}

void Roster::note_exit(Id launcher, const wire::Exit& exit) {
  const wire::WorkerName& worker = exit.worker();
  if (const auto found = workers_by_name_.find(key_of(worker)); found != workers_by_name_.end())
    depart(found->second, Exit::died);
  if (generation_ == 0 && worker.rank() < options_.workers && !exit.replaced())
    end(fmt::format("rank {} exited without joining the job", worker.rank()), wire::Ended::ORDERLY);
  wire::Notice notice;
  *notice.mutable_exit_noted() = worker;
  outbox_.send(launcher, notice);
}

void Roster::depart(Id id, Exit exit) {
  const auto node = attendees_.extract(id);
  if (!node) return;
  const Attendee& gone = node.mapped();
  wire::Notice notice;
  notice.set_evicted(true);
  if (exit == Exit::froze) outbox_.send(id, notice);
  outbox_.close(id);
  if (!gone.hello) return;
  if (gone.index) account_for(gone, exit);
  if (has_resigned_) return;
  if (gone.is_server()) {
    servers_[gone.hello->server().index()].reset();
    return list_servers();
  }
  if (!gone.is_worker()) {
    if (std::erase(launchers_, id) > 0 && generation_ == 0 && options_.workers > 0)
      end("a launcher stopped before the job began", wire::Ended::ORDERLY);
    return try_to_form();
  }
  const auto named = workers_by_name_.find(key_of(gone.hello->worker()));
  if (named != workers_by_name_.end() && named->second == id) workers_by_name_.erase(named);
  const bool was_ready = ready_.erase(id) > 0;

  wire::Departure& departure = *notice.mutable_departure();
  *departure.mutable_worker() = gone.hello->worker();
  departure.set_generation(gone.index ? generation_ : 0);
  departure.set_evicted(exit == Exit::froze);
  departure.set_broke_group(gone.broke_group);
  departure.set_dispensable(finished_ && gone.index > 0);
  tell_launchers(notice);

  const std::string reason = fmt::format(
      "rank {} {}", gone.rank(),
      exit == Exit::left                             ? "left the job"
      : exit == Exit::died || exit == Exit::vanished ? "died"
      : exit == Exit::froze ? fmt::format("sent no heartbeat for {:g} s", gone.hello->timeout_seconds())
                            : "is cut off from another worker");
  if (generation_ == 0 && gone.rank() < options_.workers) {
    if (was_ready) ++awaited_;
    // The launcher of a lost founder says whether it has a replacement.
    if (exit == Exit::left || options_.nodes == 0)
      end(reason + " before the job began", wire::Ended::FAILURE);
  }
  if (!gone.index) return try_to_form();
  if (!was_ready) --awaited_;
  // A loss says more than the broken connection that it may have caused first.
  if (broken_ && remaining_ == std::ssize(members_)) broken_->set_reason(reason);
  break_group(reason, exit == Exit::left);
  // Newcomers take over from members that were lost, but not from one that was done or gave up.
  if (--remaining_ == 0 && (finished_ || exit == Exit::left)) return end(kAllGone, wire::Ended::ORDERLY);
  try_to_form();
}

void Roster::account_for(const Attendee& gone, Exit exit) {
  const Terms::Absentee member{host_of(gone), key_of(gone.hello->worker()), gone.member_since, generation_};
  if (exit != Exit::vanished && exit != Exit::froze) {
    ++ended_members_[member.host];
    return;
  }
  // If a process of its host has been in touch all along, neither a silent network nor this process was at
  // fault.
  const bool is_in_touch =
      gone.doubt <= 0 || std::ranges::any_of(attendees_, [&](const auto& other) {
        return other.second.hello && other.second.doubt <= 0 && host_of(other.second) == member.host;
      });
  if (!is_in_touch) {
    terms_.doubt(member);
    return resign_if_outvoted();
  }
  if (exit == Exit::vanished && member.host != succession_.coordinator_host()) terms_.miss(member);
}

void Roster::resign_if_outvoted() {
  if (!ended_ && !has_resigned_ && terms_.has_lost_majority())
    resign("the coordinator has lost touch with most hosts", /*leaves=*/false);
}

std::string Roster::host_of(const Attendee& attendee) const {
  return is_loopback(attendee.hello->host()) && !first_host_.empty() ? first_host_ : attendee.hello->host();
}

void Roster::plan_succession() {
  succession_.Clear();
  succession_.set_job_id(job_id_);
  succession_.set_job(options_.job);
  succession_.set_generation(generation_);
  succession_.set_founders(options_.workers);
  succession_.set_next_rank(next_rank_);
  succession_.set_min_workers(min_workers_);
  succession_.set_fixed_size(fixed_size_);
  succession_.set_servers(static_cast<int>(servers_.size()));
  for (const Id id : members_) ++(*succession_.mutable_members_by_host())[host_of(attendees_[id])];
  HostCounts listed;
  std::vector<NetworkAddress> standbys;
  for (const auto& [id, attendee] : attendees_) {
    if (!attendee.hello || attendee.hello->standby_port() == 0) continue;
    const std::string host = host_of(attendee);
    if (outbox_.is_own(*attendee.hello)) {
      succession_.set_coordinator_host(host);
      succession_.set_coordinator_is_member(attendee.index.has_value());
    } else if (++listed[host] <= kMostStandbysOfHost) {
      standbys.push_back({host, host, attendee.hello->standby_port()});
    }
  }
  // Those of this host may well be lost with it.
  std::ranges::stable_partition(standbys, [&](const NetworkAddress& standby) {
    return standby.host != succession_.coordinator_host();
  });
  for (const NetworkAddress& standby : standbys) succession_.add_standbys(standby.text());
  if (!standbys.empty()) terms_.begin(generation_, Electorate(succession_));
  unconfirmed_ = static_cast<int>(members_.size());
}

void Roster::tell_succession(Id id) {
  const Attendee& attendee = attendees_[id];
  wire::Notice notice;
  wire::Succession& succession = *notice.mutable_succession() = succession_;
  succession.set_host(host_of(attendee));
  attendee.index ? succession.set_index(*attendee.index) : succession.clear_index();
  outbox_.send(id, notice);
}

void Roster::break_group(const std::string& reason, bool orderly) {
  if (broken_ && (orderly || !broken_->orderly())) return;
  if (!broken_) broken_.emplace().set_reason(reason);
  broken_->set_generation(generation_);
  broken_->set_orderly(orderly);
  wire::Notice notice;
  *notice.mutable_broken() = *broken_;
  tell_members(notice);
}

void Roster::try_to_form() {
  if (ended_ || has_resigned_ || is_voting_ || options_.workers == 0) return;
  if (awaited_ > 0) {
    const bool has_newcomer = generation_ > 0 && std::ssize(ready_) > remaining_ - awaited_;
    if (!has_newcomer || std::exchange(newcomer_announced_, true)) return;
    wire::Notice notice;
    notice.set_newcomer(true);
    return tell_members(notice);
  }
  is_put_off_ = terms_.may_lose_majority();
  if (is_put_off_) return;
  if (const std::optional<Id> id = cut_off_member()) {
    wire::Ended ended;
    ended.set_cause(wire::Ended::FAILURE);
    ended.set_reason(
        "this worker and another cannot connect, and the job goes on without this one. Check the network "
        "between them, and SHOAL_ADDRESS");
    outbox_.send(*id, notice_of(ended));
    return depart(*id, Exit::cut_off);
  }
  std::vector<Id> ids(ready_.begin(), ready_.end());
  if (generation_ == 0) std::erase_if(ids, [&](Id id) { return attendees_[id].rank() >= options_.workers; });
  // The members may all have been lost before they could say what their replacements say.
  if (generation_ > 0 && !ids.empty() &&
      std::ranges::all_of(ids, [&](Id id) { return attendees_[id].needs_all; }))
    insist_on_size();
  if (fixed_size_ && std::ssize(ids) > min_workers_) {
    std::ranges::stable_partition(ids, [&](Id id) { return attendees_[id].index.has_value(); });
    ids.resize(min_workers_);
  }
  if (std::ssize(ids) >= min_workers_) return form(std::move(ids));
  is_put_off_ = is_inherited_ && seconds_of_grace_ > 0;
  if (!is_put_off_) handle_shortage(static_cast<int>(ids.size()));
}

/// Ends the job, unless the launchers can still make up its minimum.
void Roster::handle_shortage(int ready) {
  if (generation_ == 0) {
    return end(
        fmt::format("the job has {} workers, and a minimum of {}. Lower the minimum", ready, min_workers_),
        wire::Ended::BAD_INPUT);
  }
  std::int64_t possible = 0;
  for (const Id id : launchers_) {
    const wire::Supply& supply = attendees_[id].supply;
    possible += std::int64_t{supply.workers()} + (fixed_size_ ? supply.reserves() : 0);
  }
  if (possible >= min_workers_) {
    wire::Notice notice;
    notice.set_shortage(true);
    return tell_launchers(notice);
  }
  if (ready == 0) return end(kAllGone, wire::Ended::ORDERLY);
  end(fmt::format("{}, which leaves {} of at least {} workers", broken_ ? broken_->reason() : "a worker left",
                  ready, min_workers_),
      wire::Ended::FAILURE);
}

/// If all members are there and yet could not connect, the same group would fail again. One end of the broken
/// link has to go, which is best told by two that blame each other.
std::optional<Roster::Id> Roster::cut_off_member() const {
  if (remaining_ < std::ssize(members_) || is_inherited_) return std::nullopt;
  std::optional<Id> suspect;
  for (int index = static_cast<int>(members_.size()) - 1; index >= 0; --index) {
    const std::optional<int> blamed = attendees_.at(members_[index]).unreachable;
    if (!blamed) continue;
    if (attendees_.at(members_[*blamed]).unreachable == index) return members_[index];
    if (!suspect) suspect = members_[std::max(index, *blamed)];
  }
  return suspect;
}

void Roster::form(std::vector<Id> ids) {
  std::ranges::stable_sort(ids, {}, [&](Id id) { return attendees_[id].rank(); });
  members_ = std::move(ids);
  awaited_ = remaining_ = static_cast<int>(members_.size());
  broken_.reset();
  newcomer_announced_ = finished_ = is_inherited_ = false;
  finishers_.clear();
  ended_members_.clear();
  ++generation_;
  for (int index = 0; index < remaining_; ++index) {
    Attendee& member = attendees_[members_[index]];
    if (!member.index) member.member_since = generation_;
    member.index = index;
    member.unreachable.reset();
    member.broke_group = false;
    ready_.erase(members_[index]);
  }
  plan_succession();
  for (const auto& [id, attendee] : attendees_) {
    if (attendee.hello) tell_succession(id);
  }
  wire::Notice notice;
  notice.mutable_group()->set_generation(generation_);
  notice.mutable_group()->set_size(remaining_);
  tell_launchers(notice);
  for (int index = 0; index < remaining_; ++index) {
    notice.mutable_group()->set_index(index);
    notice.mutable_group()->set_host(host_of(attendees_[members_[index]]));
    outbox_.send(members_[index], notice);
  }
  try_to_form();
}

void Roster::tell_members(const wire::Notice& notice) {
  for (const Id id : members_) {
    if (attendees_.contains(id)) outbox_.send(id, notice);
  }
}

void Roster::tell_launchers(const wire::Notice& notice) {
  for (const Id id : launchers_) outbox_.send(id, notice);
}

}  // namespace shoal::detail
