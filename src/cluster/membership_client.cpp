#include "cluster/membership_client.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <membership.grpc.pb.h>

#include "base/fail.h"
#include "cluster/job.h"
#include "cluster/roster.h"
#include "cluster/rpc.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

constexpr int kHeartbeatsPerTimeout = 5;
constexpr auto kSayGoodbye = 1s;
constexpr auto kBetweenLooks = 10ms;
/// Each standby has this head start on the next, so that a large job does not connect to all of them.
constexpr int kLooksOfHeadStart = 5;

void await_connection(grpc::Channel& channel, const MembershipClient::Options& options,
                      const WaitLimit& limit) {
  const std::string awaited = fmt::format("the coordinator at {}", options.address.text());
  const char* advice = !options.security.authority.empty()
                           ? "Check that it runs with TLS, and that its certificate names that host"
                           : "Check that it runs there, without TLS";
  const auto start = std::chrono::steady_clock::now();
  bool told = false;
  while (!channel.WaitForConnected(std::chrono::system_clock::now() + 50ms)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (limit.cancellation.cancelled()) fail<Cancelled>("cancelled while waiting for {}.", awaited);
    if (waited >= limit.timeout)
      fail<DeadlineExceeded>("waited {:g} s for {}. {}.", limit.timeout.count(), awaited, advice);
    if (waited >= kQuietWait && !std::exchange(told, true))
      options.log(fmt::format("Waiting up to {:g} s for {}. {}.{}", limit.timeout.count(), awaited, advice,
                              options.why));
  }
}

/// A coordinator or a standby. Under TLS all have the name of the first.
struct Peer {
  NetworkAddress address;
  std::shared_ptr<grpc::Channel> channel;
};

struct Call {
  Call(Peer callee, const distributed::Security& security)
      : peer(std::move(callee)), stub(wire::Membership::NewStub(peer.channel)) {
    add_token(context, peer.address, security);
    stream = stub->Attend(&context);
  }

  Peer peer;
  std::unique_ptr<wire::Membership::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<wire::Report, wire::Notice>> stream;
};

}  // namespace

class MembershipClient::State {
 public:
  State(Options options, wire::Hello hello, Listener listener, const WaitLimit& limit)
      : options_(std::move(options)),
        hello_(std::move(hello)),
        timeout_(hello_.timeout_seconds()),
        listener_(std::move(listener)) {
    hello_.set_version(job_version());
    hello_.set_host(options_.address.local_end());
    hello_.set_first_host(options_.address.numeric);
    const Peer first = peer_at(entry());
    await_connection(*first.channel, options_, limit);
    attend(first);
    reader_ = std::jthread([this] { follow_the_coordinator(); });
    heart_ = std::jthread([this] { beat(); });
  }

  ~State() {
    wire::Report report;
    report.set_goodbye(true);
    std::unique_lock lock(mutex_);
    leaving_ = true;
    if (is_open_) call_->stream->Write(report);
    changed_.notify_all();
    changed_.wait_for(lock, kSayGoodbye, [this] { return !is_open_; });
    call_->context.TryCancel();
  }

  void send(const wire::Report& report) {
    const std::lock_guard lock(mutex_);
    if (is_open_) call_->stream->Write(report);
  }

 private:
  /// How a call has ended.
  struct Parting {
    grpc::Status status{};
    /// The last notice that says what follows, if there was one.
    wire::Notice notice{};
    bool was_welcomed = false, was_silent = false;
  };

  [[nodiscard]] std::string entry() const {
    return options_.entry.empty() ? options_.address.numeric_text() : options_.entry;
  }

  [[nodiscard]] Peer peer_at(const std::string& numeric) const {
    const NetworkAddress given = NetworkAddress::parse(numeric);
    const NetworkAddress address{options_.address.host, given.host, given.port};
    return {address, open_channel(address, options_.security)};
  }

  /// Does nothing once the client is being destroyed.
  void attend(const Peer& peer) {
    wire::Report report;
    *report.mutable_hello() = hello_;
    const std::lock_guard lock(mutex_);
    if (leaving_) return;
    call_ = std::make_unique<Call>(peer, options_.security);
    call_->stream->Write(report);
    silent_beats_ = 0;
    has_given_up_ = false;
    is_open_ = true;
  }

  void follow_the_coordinator() {
    wire::Notice last;
    wire::Ended& ended = *last.mutable_ended();
    try {
      while (move_on(listen(), ended) && !leaving_) {
      }
    } catch (const Error& error) {
      ended.set_cause(wire::Ended::FAILURE);
      ended.set_reason(error.what());
    }
    ended.set_connection_closed(true);
    if (!leaving_) listener_(last);
  }

  Parting listen() {
    Parting parting;
    wire::Succession& succession = *hello_.mutable_returning()->mutable_succession();
    for (wire::Notice notice; call_->stream->Read(&notice);) {
      silent_beats_ = 0;
      if (notice.has_welcome()) {
        parting.was_welcomed = true;
        coordinator_ = call_->peer.address.numeric_text();
        notice.mutable_welcome()->set_coordinator(coordinator_);
        succession.set_job_id(notice.welcome().job_id());
      }
      if (notice.has_succession()) succession = notice.succession();
      if (notice.has_moved() || notice.has_resigned() || notice.has_no_majority() || notice.has_evicted() ||
          notice.has_ended()) {
        if (!parting.notice.has_ended()) parting.notice = notice;
      }
      if (!leaving_) listener_(notice);
    }
    {
      const std::lock_guard lock(mutex_);
      is_open_ = false;
      parting.was_silent = has_given_up_;
    }
    changed_.notify_all();
    parting.status = call_->stream->Finish();
    return parting;
  }

  /// Attends whoever comes next. If nobody does, it says why in `ended`.
  bool move_on(const Parting& parting, wire::Ended& ended) {
    if (leaving_) return false;
    const wire::Notice& notice = parting.notice;
    const NetworkAddress& address = call_->peer.address;
    const std::string name =
        address.numeric == options_.address.numeric ? address.text() : address.numeric_text();
    if (parting.status.error_code() == grpc::StatusCode::UNAUTHENTICATED) {
      ended.set_cause(wire::Ended::BAD_INPUT);
      ended.set_reason(
          fmt::format("the coordinator at {} refuses this token. Set the same SHOAL_TOKEN for both", name));
      return false;
    }
    wire::Return& returning = *hello_.mutable_returning();
    wire::Succession& succession = *returning.mutable_succession();
    if (parting.was_welcomed || returning.reason().empty()) {
      returning.set_reason(
          notice.has_resigned() ? notice.resigned().reason()
          : notice.has_evicted()
              ? fmt::format("this process sent no heartbeat for {:g} s, and its job is gone",
                            timeout_.count())
          : parting.was_silent
              ? fmt::format("the coordinator at {} has not answered for {:g} s", name, timeout_.count())
              : fmt::format("the coordinator at {} is gone", name));
    }
    ended.set_reason(returning.reason());
    const bool hung_up = parting.status.ok() && notice.kind_case() == wire::Notice::KIND_NOT_SET;
    // A coordinator that hangs up in good order has said why. A server that was dropped has been replaced.
    if (notice.has_ended() || hung_up || (notice.has_evicted() && hello_.has_server())) {
      if (!parting.status.ok()) ended.set_cause(wire::Ended::FAILURE);
      return false;
    }
    ended.set_cause(wire::Ended::FAILURE);
    if (parting.was_welcomed && !notice.has_moved()) note_loss(parting);

    // Each standby is asked once, which ends the search.
    auto& standbys = *succession.mutable_standbys();
    standbys.erase(std::remove(standbys.begin(), standbys.end(), address.numeric_text()), standbys.end());
    if (notice.has_no_majority()) standbys.Clear();
    std::vector<std::string> next(standbys.begin(), standbys.end());
    if (notice.has_moved()) next.insert(next.begin(), notice.moved());
    if (notice.has_evicted()) next.insert(next.begin(), address.numeric_text());
    // The others may have had more patience with a silent coordinator, which has then gone on.
    if (notice.has_no_majority() && returning.was_silent() && !coordinator_.empty())
      next = {std::exchange(coordinator_, "")};
    if (notice.has_no_majority() && !std::exchange(lacks_majority_, true)) {
      returning.set_reason(returning.reason() + ", and too few hosts are left to take over");
      ended.set_reason(returning.reason());
    }
    if (succession.generation() == 0 && (notice.has_moved() || was_sent_on_) && !notice.has_evicted()) {
      // It has not been in the job yet, and can ask again where the coordinator is.
      was_sent_on_ = true;
      succession.Clear();
      next.push_back(entry());
    }
    const std::optional<Peer> peer = first_to_answer(next);
    if (peer) attend(*peer);
    return peer.has_value();
  }

  /// Makes the greeting that the next coordinator gets, and tells the listener.
  void note_loss(const Parting& parting) {
    wire::Return& returning = *hello_.mutable_returning();
    wire::Succession& succession = *returning.mutable_succession();
    const wire::Notice& notice = parting.notice;
    lacks_majority_ = false;
    returning.set_was_silent(parting.was_silent);
    // Between hosts, a firewall can break a connection too.
    const bool has_died = !parting.was_silent && notice.kind_case() == wire::Notice::KIND_NOT_SET &&
                          succession.host() == succession.coordinator_host();
    *returning.mutable_ended_by_host() = notice.resigned().ended_by_host();
    if (has_died && succession.coordinator_is_member())
      (*returning.mutable_ended_by_host())[succession.host()] = 1;
    if (notice.has_evicted()) return succession.clear_index();
    if (succession.standbys().empty()) return;
    wire::Notice lost;
    lost.mutable_coordinator_lost()->set_reason(returning.reason());
    lost.mutable_coordinator_lost()->set_orderly(notice.resigned().leaves());
    listener_(lost);
  }

  /// All who have lost a coordinator have to choose alike, so a later address counts only once those before
  /// it have refused or stayed silent.
  std::optional<Peer> first_to_answer(const std::vector<std::string>& addresses) {
    const auto looks = static_cast<int>(Seconds(patience_with_standbys(hello_)) / kBetweenLooks);
    std::vector<Peer> peers;
    std::vector<bool> has_refused(addresses.size());
    for (int look = 0; look <= looks && std::ranges::count(has_refused, false) > 0; ++look) {
      const bool all_refused = std::ranges::count(has_refused, true) == std::ssize(peers);
      if (peers.size() < addresses.size() && (all_refused || look % kLooksOfHeadStart == 0))
        peers.push_back(peer_at(addresses[peers.size()]));
      // Waiting on a channel is what makes gRPC poll its socket.
      bool awaits_earlier = false;
      for (std::size_t i = 0; i < peers.size(); ++i) {
        if (has_refused[i]) continue;
        grpc::Channel& channel = *peers[i].channel;
        if (!awaits_earlier) channel.WaitForConnected(std::chrono::system_clock::now() + kBetweenLooks);
        const grpc_connectivity_state state = channel.GetState(true);
        if (state == GRPC_CHANNEL_READY && (!awaits_earlier || look == looks)) return peers[i];
        has_refused[i] = state == GRPC_CHANNEL_TRANSIENT_FAILURE;
        awaits_earlier = awaits_earlier || !has_refused[i];
      }
      if (leaving_) break;
    }
    return std::nullopt;
  }

  [[nodiscard]] Seconds pause() const {
    return std::min(timeout_ / kHeartbeatsPerTimeout, Seconds(kLongestHeartbeatPause));
  }
  /// It counts beats rather than time, so that a pause of this process is not held against the coordinator.
  [[nodiscard]] bool silent() const { return silent_beats_.load() * pause() > timeout_; }

  void beat() {
    wire::Report report;
    report.mutable_heartbeat();
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, pause(), [this] { return leaving_.load(); })) {
      if (!is_open_) continue;
      ++silent_beats_;
      has_given_up_ = has_given_up_ || silent();
      if (has_given_up_) {
        call_->context.TryCancel();
      } else {
        call_->stream->Write(report);
      }
    }
  }

  const Options options_;
  // These four are the reader's, once it runs.
  wire::Hello hello_;
  /// The last that has welcomed this client.
  std::string coordinator_;
  bool was_sent_on_ = false, lacks_majority_ = false;

  const Seconds timeout_;
  Listener listener_;
  /// Guards writes, the two flags below and changes of `call_`.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Call> call_;
  bool is_open_ = false, has_given_up_ = false;
  std::atomic<bool> leaving_ = false;
  std::atomic<int> silent_beats_ = 0;
  std::jthread reader_, heart_;
};

MembershipClient::MembershipClient(Options options, wire::Hello hello, Listener listener,
                                   const WaitLimit& limit)
    : state_(std::make_unique<State>(std::move(options), std::move(hello), std::move(listener), limit)) {}

MembershipClient::~MembershipClient() = default;

void MembershipClient::send(const wire::Report& report) { state_->send(report); }

void throw_ended(const wire::Ended& ended) {
  if (ended.cause() == wire::Ended::BAD_INPUT) fail("{}.", ended.reason());
  fail<JobEnded>("{}.", ended.reason());
}

}  // namespace shoal::detail
