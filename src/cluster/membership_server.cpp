#include "cluster/membership_server.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <membership.grpc.pb.h>

#include "base/fail.h"
#include "cluster/candidate.h"
#include "cluster/rpc.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Reactor = grpc::ServerBidiReactor<wire::Report, wire::Notice>;

constexpr std::chrono::milliseconds kTick{100};
/// For the last notices to go out.
constexpr std::chrono::milliseconds kLinger{300};
constexpr std::chrono::milliseconds kBetweenAnnouncements{300};

/// It uses gRPC's callbacks, so that a peer that does not read never holds up the rest.
class GrpcMembershipServer final : public MembershipServer,
                                   public wire::Membership::CallbackService,
                                   private Roster::Outbox {
 public:
  GrpcMembershipServer(distributed::Security security, const std::optional<Roster::Options>& founding)
      : security_(std::move(security)), candidate_(*this, founding) {}

  ~GrpcMembershipServer() override {
    announcer_ = {};
    clock_ = {};
    if (!server_) return;
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [id, stream] : streams_) stream->close(grpc::Status::OK);
    }
    server_->Shutdown(std::chrono::system_clock::now() + kLinger);
  }

  bool listen(NetworkAddress own, const NetworkAddress& first) {
    const std::lock_guard lock(mutex_);
    address_ = own;
    // Other hosts know this one by another address, which nothing here tells.
    if (own.is_loopback() && first.is_own_host_name() && !security_.token.empty()) own.numeric = "0.0.0.0";
    server_ = start_server(*this, own, security_);
    if (!server_) return false;
    address_.port = own.port;
    own_host_ = first.local_end();
    clock_ = std::jthread([this](const std::stop_token& stop) { keep_time(stop); });
    if (first.port != 0 && first.numeric_text() != address_.numeric_text())
      announcer_ = std::jthread([this, first](const std::stop_token& stop) { announce_at(first, stop); });
    return true;
  }

  [[nodiscard]] const NetworkAddress& address() const override { return address_; }

  [[nodiscard]] bool leads() const override {
    const std::lock_guard lock(mutex_);
    return candidate_.leads();
  }

  void overhear(const wire::Notice& notice) override {
    const std::lock_guard lock(mutex_);
    candidate_.overhear(notice);
  }

  void step_down(const std::string& reason) override {
    const std::lock_guard lock(mutex_);
    candidate_.step_down(reason);
  }

  Reactor* Attend(grpc::CallbackServerContext* call) override {
    const std::lock_guard lock(mutex_);
    const Roster::Id id = next_id_++;
    Stream& stream = *(streams_[id] = std::make_unique<Stream>(*this, id));
    if (has_token(*call, security_)) {
      candidate_.open(id);
      stream.read();
    } else {
      stream.close({grpc::StatusCode::UNAUTHENTICATED, "wrong token"});
    }
    return &stream;
  }

 private:
  /// Its public functions are called with the server's mutex held.
  class Stream final : public Reactor {
   public:
    Stream(GrpcMembershipServer& server, Roster::Id id) : server_(server), id_(id) {}

    void read() {
      if (!status_) StartRead(&report_);
    }

    void send(const wire::Notice& notice) {
      if (status_) return;
      queue_.push_back(notice);
      if (queue_.size() == 1) StartWrite(&queue_.front());
    }

    void close(const grpc::Status& status) {
      if (status_) return;
      status_ = status;
      if (queue_.empty()) Finish(status);
    }

   private:
    void OnReadDone(bool ok) override {
      const std::lock_guard lock(server_.mutex_);
      server_.note_any_pause();
      if (!ok) return server_.candidate_.lose(id_);
      server_.candidate_.hear(id_, report_);
      read();
    }

    void OnWriteDone(bool ok) override {
      const std::lock_guard lock(server_.mutex_);
      ok ? queue_.pop_front() : queue_.clear();
      if (!queue_.empty()) {
        StartWrite(&queue_.front());
      } else if (status_) {
        Finish(*status_);
      }
    }

    void OnDone() override {
      const std::lock_guard lock(server_.mutex_);
      server_.streams_.erase(Roster::Id(id_));
    }

    GrpcMembershipServer& server_;
    Roster::Id id_;
    wire::Report report_;
    /// The first is being written.
    std::deque<wire::Notice> queue_;
    /// Set once it is closing.
    std::optional<grpc::Status> status_;
  };

  void send(Roster::Id to, const wire::Notice& notice) override {
    if (const auto found = streams_.find(to); found != streams_.end()) found->second->send(notice);
  }

  void close(Roster::Id id) override {
    if (const auto found = streams_.find(id); found != streams_.end()) found->second->close(grpc::Status::OK);
  }

  [[nodiscard]] bool is_own(const wire::Hello& hello) const override {
    return hello.standby_port() == address_.port && hello.host() == own_host_;
  }

  /// It counts ticks rather than time, so that a pause of this process is not held against the others.
  void keep_time(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    std::condition_variable_any asleep;
    while (!asleep.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
      note_any_pause();
      candidate_.tick(Seconds(kTick).count());
    }
  }

  /// It comes before all else that a process does when it wakes.
  void note_any_pause() {
    const Clock::time_point last = std::exchange(awake_at_, Clock::now());
    if (awake_at_ - last > 2 * kTick) candidate_.note_pause(Seconds(awake_at_ - last).count());
  }

  /// A host that is started again comes to the job's first address, or listens there and would begin a second
  /// job.
  void announce_at(const NetworkAddress& first, const std::stop_token& stop) {
    std::shared_ptr<grpc::Channel> channel;
    std::unique_lock lock(mutex_);
    std::condition_variable_any asleep;
    while (!asleep.wait_for(lock, stop, kBetweenAnnouncements, [&] { return stop.stop_requested(); })) {
      std::optional<wire::Hello> hello = candidate_.announcement();
      if (!hello) continue;
      lock.unlock();
      if (!channel) channel = open_channel(first, security_);
      wire::Report report;
      *report.mutable_hello() = std::move(*hello);
      if (channel->WaitForConnected(std::chrono::system_clock::now() + kTick))
        deliver(report, channel, first);
      lock.lock();
    }
  }

  void deliver(const wire::Report& report, const std::shared_ptr<grpc::Channel>& channel,
               const NetworkAddress& to) const {
    grpc::ClientContext call;
    call.set_deadline(std::chrono::system_clock::now() + kBetweenAnnouncements);
    try {
      add_token(call, to, security_);
    } catch (const Error&) {
      // The port has passed to another user.
      return;
    }
    const auto stub = wire::Membership::NewStub(channel);
    const auto stream = stub->Attend(&call);
    stream->Write(report);
    static_cast<void>(stream->Finish());
  }

  distributed::Security security_;
  NetworkAddress address_;
  std::string own_host_;
  mutable std::mutex mutex_;
  Candidate candidate_;
  Clock::time_point awake_at_ = Clock::now();
  Roster::Id next_id_ = 0;
  std::map<Roster::Id, std::unique_ptr<Stream>> streams_;
  std::unique_ptr<grpc::Server> server_;
  std::jthread clock_, announcer_;
};

}  // namespace

std::unique_ptr<MembershipServer> MembershipServer::start(NetworkAddress& address,
                                                          const distributed::Security& security,
                                                          const Roster::Options& options) {
  auto server = std::make_unique<GrpcMembershipServer>(security, options);
  if (!server->listen(address, address)) return nullptr;
  address.port = server->address().port;
  return server;
}

std::unique_ptr<MembershipServer> MembershipServer::stand_by(const NetworkAddress& first,
                                                             const distributed::Security& security) {
  if (!security.authority.empty() && security.certificate.empty()) return nullptr;
  auto server = std::make_unique<GrpcMembershipServer>(security, std::nullopt);
  const NetworkAddress own = NetworkAddress::resolve(NetworkAddress{first.local_end()}.text());
  if (!server->listen(own, first))
    fail<Error>("cannot listen on {}. Set SHOAL_ADDRESS to an address of this host.", own.host);
  return server;
}

}  // namespace shoal::detail
