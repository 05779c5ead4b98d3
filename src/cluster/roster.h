#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <membership.pb.h>

#include "cluster/terms.h"

namespace shoal::detail {

/// The coordinator's rules, with no network and no clock. It alone forms groups, and it forms the next only
/// when every member of the last has either asked for it or been dropped, so a job never has two.
/// It resigns as soon as the members that it has lost touch with could have chosen a successor.
class Roster {
 public:
  /// Numbers a connection.
  using Id = std::uint64_t;

  /// Its calls must not block, nor call the roster.
  class Outbox {
   public:
    virtual ~Outbox() = default;
    virtual void send(Id to, const wire::Notice& notice) = 0;
    /// Hangs up once all is sent. The roster has forgotten the connection.
    virtual void close(Id id) = 0;
    /// Whether the greeting is from this very process.
    [[nodiscard]] virtual bool is_own(const wire::Hello& hello) const = 0;
  };

  /// The job starts with `workers` workers, or with those of `nodes` launchers.
  struct Options {
    int workers = 0;
    int nodes = 0;
    std::string job{};
    /// Parameter servers, besides those of the launchers.
    int servers = 0;
  };

  /// What the members of a group have given a standby.
  struct Mandate {
    wire::Succession succession;
    Electorate electorate;
    HostCounts voters;
    // See `wire::Return`.
    std::string reason;
    bool was_silent;
  };

  Roster(Outbox& outbox, Options options);
  /// A successor. The voters' greetings have to follow, and then `close_the_vote`.
  Roster(Outbox& outbox, const Mandate& mandate);
  void close_the_vote();

  void open(Id id);
  void hear(Id id, const wire::Report& report);
  /// The connection broke.
  void lose(Id id);
  /// Counts `seconds` of silence against everyone.
  void tick(double seconds);
  /// This process has not run for that long, so that others may have given up on it.
  void note_pause(double seconds);
  /// Hands the job on if its members are still at work and have standbys, and otherwise ends it.
  void step_down(const std::string& reason);
  /// If this roster has begun nothing, and is a new start of the job that `successor` speaks for, it hangs up
  /// on everyone with `notice`.
  bool give_way_to(const wire::Hello& successor, const wire::Notice& notice);

  [[nodiscard]] bool has_ended() const { return ended_.has_value(); }
  /// It has then hung up on everyone.
  [[nodiscard]] bool has_resigned() const { return has_resigned_; }

 private:
  /// `vanished` is a broken connection, and `died` a process that is known to have ended.
  enum class Exit : std::uint8_t { left, died, vanished, froze, cut_off };

  struct Attendee {
    std::optional<wire::Hello> hello;
    double silence = 0;
    /// While it is above 0, the attendee may have given up on this coordinator. It wears off.
    double doubt = 0;
    /// The first of the groups that it has been in.
    std::uint64_t member_since = 0;
    /// In the current group.
    std::optional<int> index;
    std::optional<int> unreachable;
    bool broke_group = false;
    bool needs_all = false;
    /// Of a launcher.
    wire::Supply supply;

    [[nodiscard]] bool is_worker() const { return hello && hello->has_worker(); }
    [[nodiscard]] bool is_server() const { return hello && hello->has_server(); }
    [[nodiscard]] int rank() const { return hello->worker().rank(); }
  };

  /// No group is formed from here on. Only the first call counts.
  void end(const std::string& reason, wire::Ended::Cause cause);
  void resign(const std::string& reason, bool leaves);
  void hang_up_on_all(const wire::Notice& notice);
  void answer_heartbeat(Id id);
  void greet(Id id, const wire::Hello& hello);
  [[nodiscard]] std::string objection_to(const wire::Hello& hello) const;
  void refuse(Id id, const std::string& reason, wire::Ended::Cause cause);
  void admit_launcher(Id id);
  void admit_server(Id id);
  /// Tells the workers and launchers, or only `to`.
  void list_servers(std::optional<Id> to = {});
  void welcome(Id id, int first_rank, int first_server = 0);
  void wait_for_group(Id id, const wire::Ready& ready);
  void forward(const Attendee& from, const wire::Address& address);
  void insist_on_size();
  void set_working(bool working);
  void finish();
  void note_exit(Id launcher, const wire::Exit& exit);
  void depart(Id id, Exit exit);
  /// Notes whether a member that has departed could be with another coordinator.
  void account_for(const Attendee& gone, Exit exit);
  void resign_if_outvoted();
  [[nodiscard]] std::string host_of(const Attendee& attendee) const;
  void plan_succession();
  void tell_succession(Id id);
  void break_group(const std::string& reason, bool orderly);
  void try_to_form();
  void handle_shortage(int ready);
  [[nodiscard]] std::optional<Id> cut_off_member() const;
  void form(std::vector<Id> ids);
  void tell_members(const wire::Notice& notice);
  void tell_launchers(const wire::Notice& notice);

  Outbox& outbox_;
  Options options_;
  std::string job_id_;
  /// The first coordinator's host, as the other hosts know it.
  std::string first_host_;
  std::map<Id, Attendee> attendees_;
  std::map<std::pair<int, int>, Id> workers_by_name_;
  std::vector<Id> launchers_;
  /// By index.
  std::vector<std::optional<Id>> servers_;
  int next_rank_ = 0;
  int min_workers_ = 1;
  /// Whether groups have exactly that many.
  bool fixed_size_ = false;

  std::uint64_t generation_ = 0;
  /// By index. Those that have departed stay in the list.
  std::vector<Id> members_;
  /// Members that are neither ready nor gone; before the first group, founders.
  int awaited_;
  int remaining_ = 0;
  std::set<Id> ready_;
  std::optional<wire::Broken> broken_;
  bool newcomer_announced_ = false;
  /// Whether the current group has done its work.
  bool finished_ = false;
  /// See `Notice.working`.
  bool working_ = false;
  /// The members that have reported so, until all have.
  std::set<Id> finishers_;
  std::optional<wire::Ended> ended_;

  /// Of the current group.
  wire::Succession succession_;
  Terms terms_;
  /// Members that have yet to confirm the current group.
  int unconfirmed_ = 0;
  /// The members of the current group that have certainly ended.
  HostCounts ended_members_;
  /// For which a successor still waits for latecomers, before it ends a job that has too few.
  double seconds_of_grace_ = 0;
  /// The current group is the last coordinator's.
  bool is_inherited_ = false;
  /// The next group waits for word of the missing, or for latecomers.
  bool is_put_off_ = false;
  bool is_voting_ = false, has_resigned_ = false;
};

/// Of one launcher.
inline constexpr int kMostServers = 1024;

inline constexpr double kLongestHeartbeatPause = 1;

/// The seconds for which one who has lost the coordinator waits for a standby to answer.
inline double patience_with_standbys(const wire::Hello& hello) {
  return std::min(hello.timeout_seconds(), 5.0);
}

/// What `Hello.version` has to be.
std::string job_version();

}  // namespace shoal::detail
