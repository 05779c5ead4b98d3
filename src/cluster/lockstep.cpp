#include "cluster/lockstep.h"

#include <algorithm>
#include <map>

#include <membership.pb.h>

#include "base/fail.h"
#include "base/log.h"
#include "base/text.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "io/file.h"
#include "ops/storage.h"

namespace shoal::detail {
namespace {

constexpr unsigned kAdmitRequest = 1U << 31;

/// Empty if there are none.
std::string differences(const wire::Greeting& one, int rank, const wire::Greeting& other, int other_rank) {
  const auto value_in = [](const wire::Greeting& greeting, const std::string& key) {
    const auto found = greeting.agreed().find(key);
    return found == greeting.agreed().end() ? "unset" : found->second;
  };
  Metadata all(one.agreed().begin(), one.agreed().end());
  all.insert(other.agreed().begin(), other.agreed().end());
  std::string text;
  for (const auto& [key, ignored] : all) {
    if (value_in(one, key) == value_in(other, key)) continue;
    text += fmt::format("{}{} is {} on rank {}, but {} on rank {}", text.empty() ? "" : "; ", key,
                        value_in(one, key), rank, value_in(other, key), other_rank);
  }
  return text;
}

}  // namespace

Lockstep::Lockstep(Replica& replica, Metadata agreed, Log log, WaitLimit wait)
    : job_(Job::current()),
      replica_(replica),
      agreed_(std::move(agreed)),
      log_(log_or_default(std::move(log))),
      wait_(std::move(wait)),
      membership_(job_ != nullptr && !job_->group() ? Membership::without_group : Membership::out_of_step) {}

void Lockstep::synchronize() {
  // Before any regrouping, since a part of the first group may be lost already.
  if (job_ != nullptr && replica_.is_split()) job_->insist_on_size();
  if (job_ != nullptr) job_->begin_work();
  if (job_ == nullptr && membership_ != Membership::in_step) {
    replica_.prepare(true);
    replica_.settle(true);
    membership_ = Membership::in_step;
  }
  for (bool first_group = membership_ == Membership::out_of_step; membership_ != Membership::in_step;
       first_group = false) {
    if (membership_ == Membership::without_group) job_->regroup(wait_);
    membership_ = Membership::without_group;
    try {
      if (try_to_synchronize()) membership_ = Membership::in_step;
    } catch (const WorkerLost& loss) {
      // One that leaves before the work has begun has found fault with its input, which the user has to see.
      if (first_group && job_->was_left()) throw;
      note_loss(loss);
    } catch (...) {
      // It cannot take part, and the others must not wait for it to exit.
      if (!first_group) job_->leave();
      throw;
    }
  }
}

bool Lockstep::try_to_synchronize() {
  const std::shared_ptr<LinkedGroup> group = job_->group();
  wire::Greeting own;
  own.set_fresh(fresh_);
  own.set_recovering(!loss_.empty() && !fresh_);
  own.mutable_agreed()->insert(agreed_.begin(), agreed_.end());
  own.set_processor(default_device().description());
  own.set_recoveries(recoveries_);
  own.set_bytes_sent(bytes_sent_);
  std::vector<wire::Greeting> all;
  for (const std::string& text : gather_texts("the start of training", own.SerializeAsString(), wait_))
    all.emplace_back().ParseFromString(text);

  // Newcomers are held to what the others have.
  const auto veteran = std::ranges::find(all, false, &wire::Greeting::fresh);
  const bool founding = veteran == all.end();
  const auto model = static_cast<int>(founding ? 0 : veteran - all.begin());
  const auto rank = [&](int index) { return group->links().rank(index); };
  bool all_agree = true;
  std::vector<bool> fresh;
  for (int index = 0; index < group->size(); ++index) {
    fresh.push_back(all[index].fresh());
    const std::string difference = differences(all[index], rank(index), all[model], rank(model));
    if (!difference.empty() && (founding || index == group->index()))
      fail("the workers differ: {}. Start all with the same program, settings and data.", difference);
    all_agree = all_agree && difference.empty();
    if (group->index() != model) continue;
    if (!difference.empty()) log_(fmt::format("warning: rank {} may not join: {}.", rank(index), difference));
    if (all[index].fresh() && all[index].processor() != all[model].processor()) {
      log_(fmt::format("warning: rank {} has {} and rank {} has {}, which {}.", rank(index),
                       all[index].processor(), rank(model), all[model].processor(),
                       effect_on_rounding(all[index].processor(), all[model].processor())));
    }
  }
  if (!all_agree) return false;

  replica_.prepare(founding);
  replica_.is_split() ? replica_.deal_out(founding) : equalize(founding, fresh);
  recoveries_ = std::ranges::max(all, {}, &wire::Greeting::recoveries).recoveries() +
                (std::ranges::any_of(all, &wire::Greeting::recovering) ? 1 : 0);
  bytes_sent_ = std::ranges::max(all, {}, &wire::Greeting::bytes_sent).bytes_sent();
  if (!founding && !std::exchange(is_mending_, false) && (group->index() == model || fresh_)) {
    log_(fmt::format("{} {} go{} on after {}.",
                     loss_.empty() || fresh_ ? "A worker has joined." : "warning: " + loss_,
                     group->size() == 1 ? "1 worker" : fmt::format("{} workers", group->size()),
                     group->size() == 1 ? "es" : "", replica_.position()));
  }
  replica_.settle(founding);
  fresh_ = false;
  loss_.clear();
  voted_at_ = std::chrono::steady_clock::now();
  voted_traffic_.seconds_waited = traffic_counters().seconds_waited;
  return true;
}

void Lockstep::equalize(bool founding, const std::vector<bool>& fresh) {
  // Founders have usually made the same state each, and then nothing needs to be sent.
  const std::string checksum = founding && process_count() > 1 ? checksum_of(replica_.save().arrays) : "0";
  const Note own{static_cast<double>(replica_.version()),
                 static_cast<double>(std::stoul(checksum, nullptr, 16))};
  const std::vector<Note> notes = gather_notes("comparing states", own, wait_);
  const auto progress = [&](int index) { return std::pair{!fresh[index], notes[index][0]}; };
  int leader = 0;
  for (int index = 1; index < std::ssize(notes); ++index) {
    if (progress(index) > progress(leader)) leader = index;
  }
  std::vector<int> behind;
  for (int index = 0; index < std::ssize(notes); ++index) {
    const bool differs = notes[index] != notes[leader] || (!founding && (fresh[index] || replica_.drifts()));
    if (index != leader && differs) behind.push_back(index);
  }
  if (behind.empty()) return;
  with_processes("copying the state", {}, wait_, [&](const Channel& channel) {
    if (channel.index() == leader) broadcast_weights(channel, leader, behind, replica_.save());
    if (std::ranges::count(behind, channel.index()) > 0)
      replica_.load(broadcast_weights(channel, leader, behind, {}));
  });
}

void Lockstep::note_loss(const WorkerLost& loss) {
  if (loss_.empty()) loss_ = loss.what();
  is_mending_ = false;
  job_->group()->abandon(loss.what());
  membership_ = Membership::without_group;
}

bool Lockstep::attempt(FunctionRef<void()> round) {
  if (membership_ != Membership::in_step) {
    synchronize();
    return false;
  }
  try {
    round();
  } catch (const WorkerLost& loss) {
    if (job_ == nullptr) throw;
    note_loss(loss);
  }
  return membership_ == Membership::in_step;
}

Note Lockstep::own_vote(unsigned requests, bool admits) {
  const TrafficCounters before = std::exchange(voted_traffic_, traffic_counters());
  const auto since = std::exchange(voted_at_, std::chrono::steady_clock::now());
  return {static_cast<double>(requests |
                              (admits && !replica_.is_split() && job_->has_newcomer() ? kAdmitRequest : 0)),
          std::chrono::duration<double>(voted_at_ - since).count(),
          voted_traffic_.seconds_waited - before.seconds_waited,
          static_cast<double>(voted_traffic_.bytes_sent - before.bytes_sent)};
}

std::vector<Lockstep::Vote> Lockstep::votes_in(const std::vector<Note>& notes) {
  const std::shared_ptr<LinkedGroup> group = job_->group();
  std::vector<Vote> votes;
  for (const Note& note : notes) {
    votes.push_back({group->links().rank(static_cast<int>(votes.size())), static_cast<unsigned>(note[0]),
                     note[1], note[2]});
    bytes_sent_ += static_cast<std::int64_t>(note[3]);
  }
  return votes;
}

std::vector<Lockstep::Vote> Lockstep::poll(const std::string& occasion, unsigned requests, bool admits) {
  if (job_ == nullptr) return {{0, requests}};
  std::vector<Vote> votes = votes_in(gather_notes(occasion, own_vote(requests, admits), wait_));
  if ((all_requests(votes) & kAdmitRequest) == 0) return votes;
  membership_ = Membership::without_group;
  return {};
}

void Lockstep::cast_vote(const std::string& occasion, unsigned requests) {
  job_->group()->piggyback(occasion, own_vote(requests, true));
}

std::vector<Lockstep::Vote> Lockstep::count_votes() { return votes_in(job_->group()->piggybacked(wait_)); }

bool Lockstep::compare_copies(const NamedArrays& arrays) {
  const std::string own = checksum_of_copies(arrays);
  if (own.empty()) return true;
  const std::vector<Note> notes = gather_notes("comparing checksums after " + replica_.position(),
                                               {static_cast<double>(std::stoul(own, nullptr, 16))}, wait_);
  std::map<Note, int> holders;
  for (const Note& note : notes) ++holders[note];
  if (holders.size() == 1) return true;
  const auto [usual, count] =
      *std::ranges::max_element(holders, {}, [](const auto& entry) { return entry.second; });
  std::vector<int> odd;
  for (int index = 0; index < std::ssize(notes); ++index) {
    if (notes[index] != usual) odd.push_back(job_->group()->links().rank(index));
  }
  const std::string finding = fmt::format(
      "after {}, the weights of rank {} differ from those of rank {}, as they would with faulty memory",
      replica_.position(),
      join(
          odd, [](int rank) { return std::to_string(rank); }, " and rank "),
      job_->group()->links().rank(static_cast<int>(std::ranges::find(notes, usual) - notes.begin())));
  if (2 * count <= std::ssize(notes))
    fail<DataLoss>(
        "{}. No majority tells which are right. Check those hosts, and resume from the last checkpoint.",
        finding);
  fresh_ = notes[process_index()] != usual;
  if (process_index() == 0)
    log_(fmt::format("warning: {}. {} the majority's state.", finding,
                     odd.size() == 1 ? "It takes" : "They take"));
  membership_ = Membership::out_of_step;
  is_mending_ = true;
  return false;
}

std::string Lockstep::checksum_of_copies(const NamedArrays& arrays) const {
  return process_count() > 1 && !replica_.is_split() ? checksum_of(arrays) : "";
}

void Lockstep::finish() {
  if (job_ != nullptr) job_->finish(wait_);
}

std::string effect_on_rounding(const std::string& one, const std::string& other) {
  const auto has_portable_f32 = [](const std::string& device) {
    return device.ends_with(", AVX2") || device.ends_with(", AVX-512") || device.ends_with(", NEON");
  };
  return has_portable_f32(one) && has_portable_f32(other) ? "may round differently in bf16, but not in f32"
                                                          : "may round differently";
}

unsigned all_requests(const std::vector<Lockstep::Vote>& votes) {
  unsigned requests = 0;
  for (const Lockstep::Vote& vote : votes) requests |= vote.requests;
  return requests;
}

}  // namespace shoal::detail
