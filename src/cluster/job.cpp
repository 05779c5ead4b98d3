#include "cluster/job.h"

#include <map>
#include <mutex>
#include <optional>
#include <ranges>

#include "base/fail.h"
#include "base/log.h"
#include "base/signal.h"
#include "base/text.h"
#include "cluster/membership_client.h"
#include "cluster/membership_server.h"
#include "comm/mpi_loader.h"

namespace shoal {
namespace detail {
namespace {

/// Stands for the group of a worker that has none, so that its collectives fail rather than run alone.
class NoGroup final : public ProcessGroup {
 public:
  NoGroup(int index, int size) : index_(index), size_(size) {}

  [[nodiscard]] int index() const override { return index_; }
  [[nodiscard]] int size() const override { return size_; }
  [[noreturn]] void check() const override {
    fail<Error>(
        "this worker is outside the job's group, as it came late or has left. Only a Trainer or "
        "distributed::run_steps takes workers in, so make no collective before those.");
  }
  void abandon(const std::string& /*cause*/) override {}
  std::vector<Note> meet(const std::string& /*fingerprint*/, const Note& /*note*/,
                         const WaitLimit& /*limit*/) override {
    check();
  }
  std::vector<Buffer> reduce(const AllReduce& /*reduction*/, OperandsReady /*ready*/,
                             const WaitLimit& /*limit*/) override {
    check();
  }
  std::unique_ptr<CommunicatorGroup> connect(const Shape& /*block*/, const Shape& /*processes*/) override {
    check();
  }

 private:
  int index_, size_;
};

/// What the coordinators have said.
struct Notices {
  std::optional<wire::Welcome> welcome;
  wire::Heartbeat heartbeat;
  std::optional<wire::Ended> ended;
  wire::Group group;
  // These four are about `group`.
  std::optional<std::string> parent{};
  std::optional<wire::Broken> broken{};
  bool newcomer = false;
  /// How often it has finished some work.
  int finishes = 0;
};

class Membership final : public Job {
 public:
  Membership(const Placement& placement, const distributed::JobOptions& options)
      : address_(NetworkAddress::resolve(placement.coordinator)),
        security_(security_from(options.security)),
        timeout_(timeout_from(options.timeout)),
        log_(log_or_default(options.log)),
        placement_(placement),
        carrier_(chosen_transport(placement.rank, placement.workers)) {
    hello_.mutable_worker()->set_rank(placement.rank);
    hello_.mutable_worker()->set_restarts(placement.restarts);
    hello_.set_workers(placement.workers);
    hello_.set_job(placement.job);
    hello_.set_timeout_seconds(timeout_.count());
    hello_.set_min_workers(min_workers_from(options.min_workers));
    if (placement.hosted) return;
    if (placement.rank == 0) {
      server_ = MembershipServer::start(
          address_, security_,
          {.workers = placement.workers, .job = placement.job, .servers = placement.servers});
      if (!server_) {
        fail(
            "rank 0 cannot listen at {}. Set SHOAL_COORDINATOR to an address of this host, with a free port.",
            address_.text());
      }
    } else if (carrier_ == nullptr) {
      server_ = MembershipServer::stand_by(address_, security_);
    }
    if (server_) hello_.set_standby_port(server_->address().port);
  }

  ~Membership() override { leave(); }

  void enter(const WaitLimit& limit) {
    auto client = std::make_unique<MembershipClient>(
        MembershipClient::Options{address_, security_, log_, placement_.entry,
                                  why_others_are_expected(placement_)},
        hello_, [this](const wire::Notice& notice) { hear(notice); }, limit);
    exchange_client(std::move(client));
    await([](const Notices& heard) { return heard.welcome.has_value(); }, limit,
          [&] { return fmt::format("the coordinator at {} to answer", address_.text()); });
    stand_outside();
    // A first group that fails is not replaced here: most programs cannot do with fewer workers.
    if (news().welcome->founder()) try_to_regroup(limit, /*founding=*/true);
  }

  [[nodiscard]] std::string id() const override { return news().welcome->job_id(); }
  [[nodiscard]] int founders() const override { return news().welcome->founders(); }
  [[nodiscard]] std::shared_ptr<LinkedGroup> group() const override {
    const std::lock_guard lock(mutex_);
    return group_;
  }
  [[nodiscard]] bool has_newcomer() const override {
    const std::lock_guard lock(mutex_);
    return news_.newcomer && carrier_ == nullptr;
  }
  [[nodiscard]] bool was_left() const override {
    const std::lock_guard lock(mutex_);
    return left_generation_ == news_.group.generation();
  }

  [[nodiscard]] std::vector<std::string> servers() const override {
    const std::lock_guard lock(mutex_);
    return servers_;
  }
  [[nodiscard]] const distributed::Security& security() const override { return security_; }
  [[nodiscard]] Seconds timeout() const override { return timeout_; }

  void insist_on_size() override {
    wire::Report report;
    report.set_needs_all(true);
    send_and_keep(report);
  }

  void begin_work() override {
    wire::Report report;
    report.set_working(true);
    send(report);
  }

  void finish(const WaitLimit& limit) override {
    const std::shared_ptr<LinkedGroup> members = group();
    const int awaited = ++finishes_;
    wire::Report report;
    report.set_finished(news().group.generation());
    send(report);
    const Notices now = await([&](const Notices& heard) { return heard.finishes >= awaited || heard.broken; },
                              limit, [] { return std::string("the coordinator to confirm the end"); });
    if (now.finishes >= awaited) return;
    members->links().fail(now.broken->reason());
    members->check();
  }

  void regroup(const WaitLimit& limit) override {
    if (!client_) fail<JobEnded>("this worker has left the job.");
    // Messages of the last group may still be on their way.
    if (carrier_ != nullptr)
      fail<JobEnded>("{}, and a job cannot change its workers over MPI.",
                     news().broken.value_or(wire::Broken()).reason());
    while (!try_to_regroup(limit, /*founding=*/false)) {
    }
  }

  void leave() override {
    std::shared_ptr<LinkedGroup> group;
    {
      const std::lock_guard lock(mutex_);
      group.swap(group_);
    }
    // The coordinator hears of it before the connections close, so that it can say why they did.
    exchange_client(nullptr);
    stand_outside();
    if (server_)
      server_->step_down(fmt::format("rank {} left the job, and the coordinator with it", placement_.rank));
    server_.reset();
  }

 private:
  [[nodiscard]] Notices news() const {
    const std::lock_guard lock(mutex_);
    return news_;
  }

  /// False if the new group has failed already, or if a founder turns out to have come to a job that has
  /// begun.
  bool try_to_regroup(const WaitLimit& limit, bool founding) {
    const std::uint64_t last = news().group.generation();
    wire::Report report;
    wire::Ready& ready = *report.mutable_ready();
    ready.set_generation(last);
    ready.set_founding(founding);
    if (const int peer = last > 0 && group() ? group()->links().unreachable() : -1; peer >= 0)
      ready.set_unreachable(peer);
    send_and_keep(report);
    const Notices offer = await_group(last, founding, limit);
    if (offer.group.generation() == last) return false;
    const std::shared_ptr<LinkedGroup> next = open(offer.group);
    set_current_group(next);
    try {
      connect(*next, offer.group, limit);
      return true;
    } catch (const WorkerLost&) {
      return false;
    }
  }

  Notices await_group(std::uint64_t last, bool founding, const WaitLimit& limit) {
    const auto has_formed = [&](const Notices& now) {
      return now.group.generation() > last || (founding && !now.welcome->founder());
    };
    const auto awaited = [&] {
      const Notices now = news();
      const std::vector<int> ranks(now.heartbeat.awaited().begin(), now.heartbeat.awaited().end());
      const std::string who =
          ranks.empty() ? "the other workers"
                        : fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "",
                                      detail::join(ranks, [](int rank) { return std::to_string(rank); }));
      return fmt::format("{}: {} of {} are ready", who, now.heartbeat.waiting(),
                         last == 0 ? now.welcome->workers() : now.group.size());
    };
    try {
      if (limit.timeout > kQuietWait) return await(has_formed, {kQuietWait, limit.cancellation}, awaited);
    } catch (const DeadlineExceeded&) {
      log_(fmt::format("Waiting up to {:g} s for {}.{}", limit.timeout.count(), awaited(),
                       last == 0 ? why_others_are_expected(placement_) : ""));
    }
    return await(has_formed, limit, awaited);
  }

  void stand_outside() const {
    const int rank = hello_.worker().rank();
    const int size = std::max({hello_.workers(), rank + 1, 2});
    set_current_group(std::make_shared<NoGroup>(size - 1, size));
  }

  /// Gives the old one, which has to be destroyed outside the lock, since its thread may be in `send`.
  std::unique_ptr<MembershipClient> exchange_client(std::unique_ptr<MembershipClient> next) {
    const std::lock_guard lock(client_mutex_);
    return std::exchange(client_, std::move(next));
  }

  void send(const wire::Report& report) const {
    const std::lock_guard lock(client_mutex_);
    if (client_) client_->send(report);
  }

  /// Each new coordinator gets it again, unless a later one of its kind has replaced it or a group has
  /// answered it.
  void send_and_keep(const wire::Report& report) {
    {
      const std::lock_guard lock(mutex_);
      kept_[report.kind_case()] = report;
    }
    send(report);
  }

  /// Throws if the job ends first.
  Notices await(FunctionRef<bool(const Notices&)> arrived, const WaitLimit& limit,
                FunctionRef<std::string()> awaited) {
    const auto settled = [&] {
      const std::lock_guard lock(mutex_);
      return arrived(news_) || news_.ended;
    };
    changed_.wait(settled, limit, awaited);
    Notices now = news();
    if (now.ended && !arrived(now)) throw_ended(*now.ended);
    return now;
  }

  std::shared_ptr<LinkedGroup> open(const wire::Group& offer) {
    const auto report = [this, generation = offer.generation()](const std::string& reason) {
      constexpr std::size_t kLongestReason = 4000;
      wire::Report broken;
      broken.mutable_broken()->set_generation(generation);
      broken.mutable_broken()->set_reason(reason.substr(0, kLongestReason));
      send(broken);
    };
    auto group = std::make_shared<LinkedGroup>(Links::Options{
        offer.host(), offer.index(), offer.size(), hello_.worker().rank(), timeout_, report, carrier_});
    std::shared_ptr<LinkedGroup> old = group;
    {
      const std::lock_guard lock(mutex_);
      group_.swap(old);
      group_generation_ = offer.generation();
    }
    finishes_ = 0;
    pass_on_failure();
    return group;
  }

  void connect(LinkedGroup& group, const wire::Group& offer, const WaitLimit& limit) {
    wire::Report report;
    report.mutable_address()->set_generation(offer.generation());
    report.mutable_address()->set_address(group.links().address());
    send(report);
    const auto introduced = [&](const Notices& now) { return offer.index() == 0 || now.parent; };
    const Notices now = await([&](const Notices& heard) { return introduced(heard) || heard.broken; }, limit,
                              [] { return std::string("the addresses of the other workers"); });
    if (!introduced(now)) group.links().fail(now.broken->reason());
    group.check();
    group.links().connect(now.parent.value_or(""), limit);
  }

  void hear(const wire::Notice& notice) {
    if (server_) server_->overhear(notice);
    if (notice.has_evicted())
      log_(fmt::format("This worker was dropped after {:g} s without a heartbeat. It joins again.",
                       timeout_.count()));
    std::map<wire::Report::KindCase, wire::Report> repeated;
    {
      const std::lock_guard lock(mutex_);
      if (notice.has_welcome()) {
        news_.welcome = notice.welcome();
        repeated = kept_;
      }
      if (notice.has_heartbeat()) news_.heartbeat = notice.heartbeat();
      if (notice.has_group()) {
        news_ = {news_.welcome, {}, news_.ended, notice.group()};
        kept_.erase(wire::Report::kReady);
      }
      if (notice.has_address()) news_.parent = notice.address().address();
      if (notice.has_broken()) news_.broken = notice.broken();
      if (notice.has_coordinator_lost() && (!news_.broken || !notice.coordinator_lost().orderly()))
        news_.broken = notice.coordinator_lost();
      if (notice.has_evicted())
        news_.broken.emplace().set_reason("this worker sent no heartbeat for too long");
      if (notice.broken().orderly()) left_generation_ = notice.broken().generation();
      if (notice.has_servers()) servers_ = addresses_in(notice.servers());
      if (notice.has_newcomer()) news_.newcomer = true;
      if (notice.has_finished()) ++news_.finishes;
      if (notice.has_ended() && !news_.ended) news_.ended = notice.ended();
    }
    // `ready` has to come last, since it may form a group.
    for (const auto& [kind, report] : std::views::reverse(repeated)) send(report);
    if (!notice.has_heartbeat()) pass_on_failure();
    changed_.notify();
  }

  /// Ends the waits of the group if the news are bad for it.
  void pass_on_failure() const {
    std::unique_lock lock(mutex_);
    const Notices now = news_;
    const std::shared_ptr<LinkedGroup> group = group_generation_ == now.group.generation() ? group_ : nullptr;
    lock.unlock();
    if (!group) return;
    Links& links = group->links();
    const auto pass_on = [&](const std::string& reason, bool orderly) {
      orderly ? links.explain(reason) : links.abort(reason);
    };
    if (now.broken) pass_on(now.broken->reason(), now.broken->orderly());
    if (now.ended) pass_on(now.ended->reason(), now.ended->cause() == wire::Ended::ORDERLY);
  }

  NetworkAddress address_;
  distributed::Security security_;
  Seconds timeout_;
  Log log_;
  wire::Hello hello_;
  Placement placement_;
  /// Null with Gloo.
  Transport* carrier_;
  std::unique_ptr<MembershipServer> server_;
  /// Calls of `finish` in the present group.
  int finishes_ = 0;

  mutable std::mutex mutex_;
  Signal changed_;
  Notices news_;
  std::map<wire::Report::KindCase, wire::Report> kept_;
  std::vector<std::string> servers_;
  std::optional<std::uint64_t> left_generation_;
  std::shared_ptr<LinkedGroup> group_;
  std::uint64_t group_generation_ = 0;
  mutable std::mutex client_mutex_;
  std::unique_ptr<MembershipClient> client_;
};

Job* the_job = nullptr;

}  // namespace

Job* Job::current() { return the_job; }

void Job::join(const Placement& placement, const distributed::JobOptions& options) {
  auto membership = std::make_unique<Membership>(placement, options);
  membership->enter(options.wait);
  // Made last, so that it goes at exit before anything that it uses.
  static const std::unique_ptr<Job> job = std::move(membership);
  the_job = job.get();
}

}  // namespace detail

bool distributed::is_initialized() { return detail::the_job != nullptr; }

}  // namespace shoal
