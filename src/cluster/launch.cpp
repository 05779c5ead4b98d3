// The launcher: it hosts or joins the coordinator, starts this host's workers, and sees them to their end.

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>

#include <poll.h>

#include "base/cores.h"
#include "base/fail.h"
#include "base/log.h"
#include "cluster/child.h"
#include "cluster/inbox.h"
#include "cluster/launchers.h"
#include "cluster/loopback_token.h"
#include "cluster/membership_client.h"
#include "cluster/membership_server.h"
#include "cluster/server_children.h"

namespace shoal {
namespace detail {
namespace {

using Clock = std::chrono::steady_clock;
using distributed::LaunchOptions;

constexpr int kMostWorkers = 1024;
/// Plus the signal's number, as shells report it.
constexpr int kSignalled = 128;
constexpr int kPollMilliseconds = 100;
/// For a worker to save its state and exit, once it has been told to.
constexpr std::chrono::seconds kGrace{10};

/// How often a worker that a job cannot do without is started again after a kill, unless more are asked for.
constexpr int kReplacements = 3;

/// One start of one rank.
struct Start {
  Start(int given_rank, int given_restarts, const Child::Options& options)
      : rank(given_rank), restarts(given_restarts), child(options) {}

  [[nodiscard]] bool is(const wire::WorkerName& name) const {
    return name.rank() == rank && name.restarts() == restarts;
  }

  int rank, restarts;
  Child child;
  std::optional<int> status;
  /// The launcher ended it, so its status is no news.
  bool terminated = false;
  bool replaced = false;
  bool exit_noted = false;
  /// The coordinator listens to its heartbeats.
  bool attends = false;
  /// How long a signal has kept it stopped outside the job, where it owes no heartbeat.
  Seconds stopped_for{};
  std::optional<wire::Departure> departure;
  /// When its end became known. The coordinator sees a cause leave before those that it takes along.
  int order = 0;
};

void check(const LaunchOptions& options) {
  if (options.command.empty()) fail("launch: there is no program to run. Put it after --.");
  if (options.servers < 0 || options.servers > kMostServers)
    fail("launch: {} parameter servers were asked for. Use 0 to {} on a host.", options.servers,
         kMostServers);
  if (options.workers < (options.servers > 0 && options.nodes > 1 ? 0 : 1) || options.workers > kMostWorkers)
    fail("launch: {} workers were asked for. Use 1 to {} on a host.", options.workers, kMostWorkers);
  if (options.nodes < 0 || options.restarts < 0) fail("launch: nodes and restarts cannot be negative.");
  if (options.nodes > 1 && options.coordinator.empty())
    fail("launch: {} nodes need an address to meet at. Pass --coordinator HOST:PORT on each.", options.nodes);
}

class JobLauncher {
 public:
  explicit JobLauncher(const LaunchOptions& options)
      : options_(options),
        security_(security_from(options.security)),
        timeout_(timeout_from(options.timeout)),
        min_workers_(min_workers_from(options.min_workers)),
        address_(NetworkAddress::resolve(options.coordinator.empty() ? "127.0.0.1:0" : options.coordinator)) {
    const int nodes = options.coordinator.empty() ? 1 : options.nodes;
    if (nodes > 1 && address_.is_own_host_name() && security_.token.empty()) {
      log_(fmt::format(
          "warning: here {} stands for {}. Other hosts get in only with a token: set SHOAL_TOKEN on all.",
          address_.host, address_.numeric));
    }
    // A launcher that can check a certificate but has none leaves the hosting to another.
    const bool lacks_certificate = !security_.authority.empty() && security_.certificate.empty();
    if (nodes == 1 || (nodes > 1 && !lacks_certificate))
      server_ = MembershipServer::start(address_, security_, {.nodes = nodes});
    if (!server_ && options.coordinator.empty())
      fail<Error>("launch: cannot listen on loopback. Bring it up.");
    const bool hosts = server_ != nullptr;
    // This host may be starting again, in a job that others have joined and taken over. Alone, it would begin
    // at once.
    if (hosts && nodes == 1 && !options.coordinator.empty()) std::this_thread::sleep_for(kWordOfSuccessor);
    if (!hosts) server_ = MembershipServer::stand_by(address_, security_);
    wire::Hello hello;
    if (server_) hello.set_standby_port(server_->address().port);
    hello.set_workers(options.workers);
    hello.set_servers(options.servers);
    hello.set_nodes(nodes);
    hello.set_timeout_seconds(timeout_.count());
    const auto hear_on_any_thread = [this](const wire::Notice& notice) {
      if (server_) server_->overhear(notice);
      inbox_.post(notice);
    };
    // Signals act as usual until the coordinator is there.
    client_.emplace(MembershipClient::Options{address_, security_, log_}, hello, hear_on_any_thread,
                    options.wait);
    inbox_.catch_signals();
    log_(fmt::format("{} the coordinator at {}{}.", hosts ? "Hosting" : "Joined", address_.text(),
                     nodes > 1 ? fmt::format(", for {} nodes", nodes) : ""));
  }

  ~JobLauncher() {
    client_.reset();
    if (server_) server_->step_down("the launcher that hosts the coordinator has stopped");
  }

  int run() {
    const Clock::time_point began = Clock::now();
    for (bool told = false; !welcome_;) {
      if (ended_) throw_ended(*ended_);
      if (stop_signal_ != 0) return kSignalled + stop_signal_;
      if (Clock::now() - began >= options_.wait.timeout) {
        fail<DeadlineExceeded>(
            "waited {:g} s for the other nodes to join at {}. Start `shoal launch` on each.",
            options_.wait.timeout.count(), address_.text());
      }
      if (Clock::now() - began >= kQuietWait && !std::exchange(told, true)) {
        log_(fmt::format(
            "Waiting up to {:g} s for the other nodes to join at {}, since --nodes asks for them.",
            options_.wait.timeout.count(), address_.text()));
      }
      take_turn();
    }
    for (int server = 0; server < options_.servers; ++server)
      servers_.start(welcome_->first_server() + server);
    for (int worker = 0; worker < options_.workers; ++worker) start(welcome_->first_rank() + worker, 0);
    while (!is_done()) take_turn();
    // They end by themselves with the job, unless they are still starting, or it goes on elsewhere.
    servers_.stop(SIGTERM);
    for (const auto given_up = Clock::now() + kGrace; !servers_.processes().empty(); take_turn()) {
      if (Clock::now() >= given_up) servers_.stop(SIGKILL);
    }
    return verdict();
  }

 private:
  [[nodiscard]] Child::Options options_for(int rank, int restarts) const {
    const int local_rank = rank - welcome_->first_rank();
    const CoreShare share = share_of_cores(local_rank, options_.workers);
    Child::Options child = options_in_job(fmt::format("[{}] ", rank));
    child.cores = share.cpus;
    child.variables["SHOAL_RANK"] = std::to_string(rank);
    child.variables["SHOAL_LOCAL_RANK"] = std::to_string(local_rank);
    child.variables["SHOAL_LOCAL_WORKERS"] = std::to_string(options_.workers);
    child.variables["SHOAL_RESTARTS"] = std::to_string(restarts);
    child.variables["SHOAL_CPU_CORES"] = std::to_string(share.count);
    return child;
  }

  /// A server runs on any core. Beside workers it takes one thread, as they keep the cores busy.
  [[nodiscard]] Child::Options options_for_server(int index) const {
    Child::Options child = options_in_job(fmt::format("[ps{}] ", index));
    child.variables["SHOAL_SERVER"] = std::to_string(index);
    child.variables["SHOAL_CPU_CORES"] =
        std::to_string(options_.workers > 0 ? 1 : share_of_cores(0, options_.servers).count);
    return child;
  }

  [[nodiscard]] Child::Options options_in_job(std::string prefix) const {
    return {options_.command,
            {{"SHOAL_COORDINATOR", address_.text()},
             {"SHOAL_STANDBY", server_ ? server_->address().numeric_text() : coordinator_},
             {"SHOAL_RANK", "0"},
             {"SHOAL_WORKERS", std::to_string(welcome_->workers())},
             {"SHOAL_RESTARTS", "0"},
             {"SHOAL_TIMEOUT", fmt::format("{}", timeout_.count())},
             {"SHOAL_MIN_WORKERS", std::to_string(min_workers_)},
             {"SHOAL_TOKEN", security_.token},
             {kLoopbackTokenVariable, security_.token.empty() ? loopback_token() : ""},
             {"SHOAL_TLS_CA", security_.authority.string()}},
            {},
            std::move(prefix)};
  }

  void start(int rank, int restarts) {
    const Start& started = starts_.emplace_back(rank, restarts, options_for(rank, restarts));
    log_(fmt::format("Rank {} is process {}.", rank, started.child.id()));
    guard_running();
  }

  void guard_running() const {
    std::vector<pid_t> groups = servers_.processes();
    for (const Start& start : starts_) {
      if (!start.status) groups.push_back(start.child.id());
    }
    guard_.watch(groups);
  }

  [[nodiscard]] bool is_vacant() const { return ended_ && ended_->vacant(); }

  [[nodiscard]] bool is_done() const {
    const auto is_over = [&](const Start& start) {
      // Until the others begin their work, nobody knows whether they need a replacement for it.
      const bool may_be_needed = !working_ && may_replace(start, /*needed=*/true);
      return start.status && ((start.exit_noted && !may_be_needed) || coordinator_gone_);
    };
    // The workers of other hosts need the coordinator and the servers for as long as they train.
    return std::ranges::all_of(starts_, is_over) &&
           ((!(server_ && server_->leads()) && options_.servers == 0) || ended_ || coordinator_gone_ ||
            stop_signal_ != 0);
  }

  void take_turn() {
    std::vector<pollfd> awaited{{inbox_.descriptor(), POLLIN, 0}};
    for (const Start& start : starts_) {
      for (const int pipe : start.child.pipes()) awaited.push_back({pipe, POLLIN, 0});
    }
    for (const int pipe : servers_.pipes()) awaited.push_back({pipe, POLLIN, 0});
    ::poll(awaited.data(), awaited.size(), kPollMilliseconds);
    for (const int signal : inbox_.take_signals()) pass_on(signal);
    if (options_.wait.cancellation.cancelled() && stop_signal_ == 0) pass_on(SIGTERM);
    for (const wire::Notice& notice : inbox_.take_notices()) hear(notice);
    servers_.tend();
    // A restart adds to the list.
    for (std::size_t index = 0; index < starts_.size(); ++index) {
      Start& start = starts_[index];
      start.child.relay();
      if (!start.status && start.child.reap()) bury(start);
      // It may have ended long before the job said that it needs all.
      if (may_replace(start, needs_all_)) replace(start);
    }
    end_useless_starts();
    report_supply();
  }

  /// Whether the first group still waits for this launcher's workers.
  [[nodiscard]] bool is_founding() const { return generation_ == 0 && welcome_->founder(); }

  void end_useless_starts() {
    // A turn counts for no more than its poll, so that a pause of this process is not held against workers.
    const Clock::time_point last_turn = std::exchange(turned_at_, Clock::now());
    const Seconds turn =
        std::min<Seconds>(turned_at_ - last_turn, std::chrono::milliseconds(kPollMilliseconds));
    for (Start& start : starts_) {
      start.stopped_for = !start.attends && start.child.is_stopped() ? start.stopped_for + turn : Seconds();
      const bool frozen = (start.departure && start.departure->evicted()) || start.stopped_for > timeout_;
      // A frozen worker is left alone while it could still come back, unless the others wait for it.
      if (frozen && !ended_ && (is_founding() || needs_all_ || shortage_)) start.child.signal(SIGKILL);
      // One that is still starting would wait for a coordinator that is about to go.
      const bool too_late = is_vacant() && !start.departure;
      if (too_late && !start.status && !start.terminated)
        log_(fmt::format("The job has ended before rank {} could join it.", start.rank));
      if ((frozen && ended_) || too_late || (deadline_ && Clock::now() >= *deadline_))
        terminate(start, SIGKILL);
    }
  }

  void report_supply() {
    std::pair<int, int> supply;
    auto& [workers, reserves] = supply;
    for (const Start& start : starts_) {
      const bool has_gone = start.departure && !start.departure->evicted();
      if (!start.status && (!has_gone || start.restarts < options_.restarts)) {
        ++workers;
      } else if (!start.status || may_replace(start, /*needed=*/true)) {
        ++reserves;
      }
    }
    if (starts_.empty() || std::exchange(supply_, supply) == supply) return;
    wire::Report report;
    report.mutable_supply()->set_workers(workers);
    report.mutable_supply()->set_reserves(reserves);
    client_->send(report);
  }

  void pass_on(int signal) {
    for (const Start& start : starts_) start.child.signal(signal);
    // Workers that are told to stop need the servers for their last checkpoint.
    if (signal == SIGTSTP || signal == SIGCONT) servers_.signal(signal);
    if (signal == SIGTSTP) std::raise(SIGSTOP);
    if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT) stop_signal_ = signal;
  }

  static void terminate(Start& start, int signal) {
    start.terminated = start.terminated || !start.status;
    start.child.signal(signal);
  }

  void hear_welcome(const wire::Welcome& welcome) {
    const bool has_moved = std::exchange(coordinator_, welcome.coordinator()) != welcome.coordinator();
    if (has_moved && coordinator_ != address_.numeric_text())
      log_(fmt::format("The coordinator is now at {}.", coordinator_));
    if (!welcome_) {
      welcome_ = welcome;
      return;
    }
    // This coordinator knows nothing of what the last was told.
    supply_ = {-1, -1};
    for (Start& start : starts_) {
      start.attends = false;
      if (start.status && !start.exit_noted) report_exit(start, start.replaced);
    }
  }

  void hear(const wire::Notice& notice) {
    if (notice.has_welcome()) hear_welcome(notice.welcome());
    if (notice.has_succession()) generation_ = notice.succession().generation();
    if (notice.has_needs_all()) needs_all_ = true;
    if (notice.has_working()) working_ = notice.working();
    if (notice.has_shortage() || notice.has_group()) shortage_ = notice.has_shortage();
    if (notice.has_servers()) servers_.hear_addresses(addresses_in(notice.servers()));
    if (notice.has_ended() && !ended_) ended_ = notice.ended();
    if (ended_) servers_.retire();
    if (notice.ended().connection_closed()) {
      coordinator_gone_ = true;
      // Workers in the job come to the same end by themselves, unless they are frozen.
      if (notice.ended().cause() != wire::Ended::ORDERLY && !deadline_)
        deadline_ = Clock::now() + kGrace + std::chrono::duration_cast<Clock::duration>(timeout_);
    }
    for (Start& start : starts_) {
      if (notice.has_exit_noted() && start.is(notice.exit_noted())) start.exit_noted = true;
      if (notice.has_arrival() && start.is(notice.arrival())) {
        start.attends = true;
        start.departure.reset();
      }
      if (!notice.has_departure() || !start.is(notice.departure().worker())) continue;
      start.attends = false;
      start.departure = notice.departure();
      start.order = ++ends_;
    }
  }

  [[nodiscard]] bool has_failed(const Start& start) const {
    return start.status && start.status != 0 && !start.terminated && stop_signal_ == 0;
  }

  /// `needed` says that the job cannot do without it.
  [[nodiscard]] bool may_replace(const Start& start, bool needed) const {
    if (!has_failed(start) || start.replaced || ended_ || deadline_) return false;
    const bool has_spare = start.restarts < std::max(options_.restarts, kReplacements);
    // A program that fails by itself as it starts would do so again.
    if (is_founding()) return start.status == -SIGKILL && has_spare;
    return needed && start.status < 0 ? has_spare : start.restarts < options_.restarts;
  }

  void replace(Start& failed) {
    failed.replaced = true;
    start(failed.rank, failed.restarts + 1);
  }

  void report_exit(const Start& start, bool is_replaced) {
    wire::Report report;
    wire::Exit& exit = *report.mutable_exited();
    exit.mutable_worker()->set_rank(start.rank);
    exit.mutable_worker()->set_restarts(start.restarts);
    exit.set_replaced(is_replaced);
    client_->send(report);
  }

  void bury(Start& start) {
    const int status = *(start.status = start.child.reap());
    if (!start.departure) start.order = ++ends_;
    guard_running();
    const bool is_replaced = may_replace(start, needs_all_);
    report_exit(start, is_replaced);
    if (!has_failed(start)) return;
    log_(status > 0 ? fmt::format("Rank {} exited with status {}.", start.rank, status)
                    : fmt::format("Rank {} was killed by signal {} ({}).", start.rank, -status,
                                  ::strsignal(-status)));
    if (is_founding() && !is_replaced && !deadline_) {
      // With no group, nothing tells the others.
      for (Start& other : starts_) terminate(other, SIGTERM);
      deadline_ = Clock::now() + kGrace;
    }
  }

  /// The status of the first worker to fail, leaving out those that the job recovered from.
  [[nodiscard]] int verdict() const {
    if (starts_.empty())
      return stop_signal_ != 0                                   ? kSignalled + stop_signal_
             : ended_ && ended_->cause() == wire::Ended::ORDERLY ? 0
                                                                 : 1;
    const bool any_succeeded =
        std::ranges::any_of(starts_, [](const Start& start) { return start.status == 0; });
    const auto recovered_from = [&](const Start& start) {
      if (start.status == -SIGKILL && start.departure && start.departure->dispensable()) return true;
      if (generation_ == 0) return start.replaced;
      return start.departure ? start.departure->generation() < generation_
                             : !coordinator_gone_ || is_vacant();
    };
    const auto precedence = [&](const Start& start) {
      return std::tuple{start.status == 0,
                        recovered_from(start),
                        start.terminated,
                        start.departure.has_value(),
                        start.departure && !start.departure->broke_group(),
                        start.order};
    };
    const Start& first = *std::ranges::min_element(starts_, {}, precedence);
    if (recovered_from(first) && any_succeeded) return 0;
    return *first.status >= 0 ? *first.status : kSignalled - *first.status;
  }

  const LaunchOptions& options_;
  distributed::Security security_;
  Seconds timeout_;
  int min_workers_;
  NetworkAddress address_;
  Log log_ = [say = log_or_default({})](const std::string& line) { say("[launch] " + line); };
  OrphanGuard guard_;
  LauncherInbox inbox_;
  std::unique_ptr<MembershipServer> server_;
  std::optional<MembershipClient> client_;

  /// The first, which has dealt the ranks.
  std::optional<wire::Welcome> welcome_;
  std::string coordinator_;
  std::uint64_t generation_ = 0;
  std::optional<wire::Ended> ended_;
  bool coordinator_gone_ = false, needs_all_ = false, working_ = false, shortage_ = false;
  /// The workers and reserves that the coordinator last heard of.
  std::pair<int, int> supply_{options_.workers, 0};
  Clock::time_point turned_at_ = Clock::now();
  std::deque<Start> starts_;
  ServerChildren servers_{std::bind_front(&JobLauncher::options_for_server, this),
                          [this] { guard_running(); }, log_};
  int ends_ = 0;
  int stop_signal_ = 0;
  /// When those that still run are killed.
  std::optional<Clock::time_point> deadline_;
};

}  // namespace
}  // namespace detail

int distributed::launch(const LaunchOptions& options) {
  detail::check(options);
  return detail::JobLauncher(options).run();
}

}  // namespace shoal
