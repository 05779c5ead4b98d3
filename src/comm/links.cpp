// It uses Gloo's messages and none of its collectives, whose order of additions depends on the number of
// processes.

#include "comm/links.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "base/watch.h"
#include "comm/gloo_context.h"
#include "comm/handshake.h"
#include "runtime/process_group.h"
#include "shoal/processes.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// A broken connection is rarely the cause, which the coordinator takes a moment to name.
constexpr auto kWaitForReason = 1s;
/// Gloo's header. A message has one, and each side announces it with another.
constexpr std::size_t kHeaderBytes = 48;
/// The callers' tags follow it.
constexpr int kIntroductionTag = 0;
constexpr auto kBetweenCalls = 5ms;

/// Gloo writes to sockets whose other end may have died.
void ignore_broken_pipes() {
  struct sigaction action{};
  if (::sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
    std::signal(SIGPIPE, SIG_IGN);
}

}  // namespace

class Links::State {
 public:
  explicit State(Options given)
      : options(std::move(given)),
        ranks(options.size),
        addresses(options.size),
        hosts(options.size),
        connections_(options.size) {
    std::iota(ranks.begin(), ranks.end(), 0);
    ranks[options.index] = options.rank;
    if (options.size == 1) return;
    ignore_broken_pipes();
    try {
      context.emplace(options.index, options.size);
      addresses[options.index] =
          handshake_.emplace(options.host, options.index, options.size, std::bind_front(&State::admit, this))
              .address();
    } catch (const std::exception& error) {
      detail::fail<Error>(
          "cannot listen for {} workers on {}: {}. Set SHOAL_ADDRESS to an address of this host, or raise "
          "the "
          "limit on open files.",
          options.size - 1, options.host, error.what());
    }
    watch_.emplace([this] { enforce_limits(); });
  }

  /// Returns once there is a connection to `peer`. Without its address, it waits to be called.
  void reach(int peer, const CancellationToken& cancellation) {
    if (connections_[peer] == Connection::made) return;
    const Clock::time_point start = Clock::now();
    try {
      blocking(peer, nullptr, {options.timeout, cancellation}, "connecting", [&] { call_or_await(peer); });
    } catch (const DeadlineExceeded&) {
      unreachable = peer;
      detail::fail<WorkerLost>("rank {} cannot connect to rank {}.", options.rank, ranks[peer]);
    } catch (const WorkerLost&) {
      // The other end may have given up first. A short wait was ended by something else.
      if (2 * (Clock::now() - start) >= options.timeout) unreachable = peer;
      throw;
    }
  }

  template <class Byte>
  void post(Transfers& transfers, int peer, int tag, std::span<Byte> bytes,
            const CancellationToken& cancellation) {
    const bool is_carried = options.carrier != nullptr && tag != kIntroductionTag;
    if (!is_carried) reach(peer, cancellation);
    Transport& transport = is_carried ? *options.carrier : *context;
    const int target = is_carried ? ranks[peer] : peer;
    guarded(peer, [&] {
      if constexpr (std::is_const_v<Byte>) {
        transfers.push_back({transport.send(target, tag, bytes), peer});
      } else {
        transfers.push_back({transport.receive(target, tag, bytes), peer});
      }
    });
  }

  const ExchangePlan& plan_for(Members members) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = plans_.try_emplace(members);
    if (!is_new) return entry->second;
    std::vector<int> of_members(members.count);
    for (int member = 0; member < members.count; ++member)
      of_members[member] = hosts[members.first + member * members.stride];
    return entry->second = plan_exchange(of_members, (options.index - members.first) / members.stride);
  }

  [[nodiscard]] bool has_failed() const { return failed_; }

  /// Runs a call of the transport's that involves `peer`, and turns its failure into one of ours.
  void guarded(int peer, FunctionRef<void()> call) {
    check();
    try {
      call();
    } catch (const std::exception&) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, kWaitForReason, [&] { return !reason_.empty(); });
      lock.unlock();
      abort(fmt::format("rank {} lost its connection to rank {}", options.rank, ranks[peer]), true);
      check();
    }
  }

  /// The same for a call that blocks. `transfer` is null while connecting.
  void blocking(int peer, const Transfer* transfer, const WaitLimit& limit, std::string_view purpose,
                FunctionRef<void()> call) {
    Wait wait{transfer, limit, Clock::now()};
    try {
      const Watched watched(*this, wait);
      guarded(peer, call);
      check();
    } catch (const WorkerLost&) {
      if (!wait.over) throw;
      if (limit.cancellation.cancelled())
        detail::fail<Cancelled>("cancelled while waiting for rank {} in {}.", ranks[peer], purpose);
      detail::fail<DeadlineExceeded>(
          "waited {:g} s for rank {} in {}. If it is only slow, raise the time-out.", limit.timeout.count(),
          ranks[peer], purpose);
    }
  }

  void check() const {
    if (!failed_) return;
    const std::lock_guard lock(mutex_);
    throw WorkerLost(reason_ + ".");
  }

  void explain(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (reason_.empty()) {
      reason_ = reason;
      explained_at_ = Clock::now();
    }
    changed_.notify_all();
  }

  void abort(const std::string& reason, bool report) {
    explain(reason);
    {
      const std::lock_guard lock(mutex_);
      if (failed_.exchange(true)) return;
      for (const Wait* wait : waits_) {
        if (wait->transfer != nullptr) wait->transfer->message->abort();
      }
    }
    if (report && options.on_failure) options.on_failure(reason);
    if (context) context->close();
  }

  const Options options;
  // These three are by index, and complete once `connect` has returned.
  std::vector<int> ranks;
  std::vector<std::string> addresses;
  std::vector<int> hosts;
  std::atomic<int> unreachable = -1;
  std::optional<GlooContext> context;

 private:
  enum class Connection : std::uint8_t { none, calling, attaching, made };

  bool advance(int peer, Connection from, Connection to) {
    return connections_[peer].compare_exchange_strong(from, to);
  }

  void attach(int peer, const Descriptor& socket) {
    context->attach(peer, socket, options.timeout);
    const std::lock_guard lock(mutex_);
    if (!failed_) connections_[peer] = Connection::made;
    changed_.notify_all();
  }

  /// If two processes call each other at once, the call from the lower index counts.
  void admit(int peer, const Descriptor& socket, FunctionRef<void()> answer) {
    if (!advance(peer, Connection::none, Connection::attaching) &&
        (peer > options.index || !advance(peer, Connection::calling, Connection::attaching)))
      return;
    try {
      answer();
      attach(peer, socket);
    } catch (const std::exception& error) {
      abort(fmt::format("rank {} cannot take a connection: {}", options.rank, error.what()), true);
    }
  }

  void call_or_await(int peer) {
    const bool calls = !addresses[peer].empty() && advance(peer, Connection::none, Connection::calling);
    for (; connections_[peer] != Connection::made; check()) {
      if (calls && connections_[peer] == Connection::calling) {
        const Descriptor socket = call(peer);
        if (socket.get() >= 0 && advance(peer, Connection::calling, Connection::attaching))
          attach(peer, socket);
      }
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, kBetweenCalls, [&] { return connections_[peer] == Connection::made; });
    }
  }

  Descriptor call(int peer) {
    try {
      return handshake_.value().call(addresses[peer], [&] { check(); });
    } catch (const std::system_error&) {
      unreachable = peer;
      throw;
    }
  }

  struct Wait {
    const Transfer* transfer;
    const WaitLimit& limit;
    Clock::time_point start;
    std::atomic<bool> over = false;
  };

  class Watched {
   public:
    Watched(State& state, Wait& wait) : state_(state) {
      const std::lock_guard lock(state_.mutex_);
      place_ = state_.waits_.insert(state_.waits_.end(), &wait);
    }
    Watched(const Watched&) = delete;
    Watched& operator=(const Watched&) = delete;
    ~Watched() {
      const std::lock_guard lock(state_.mutex_);
      state_.waits_.erase(place_);
    }

   private:
    State& state_;
    std::list<Wait*>::iterator place_;
  };

  /// Gloo's waits know no cancellation, so this ends them. Closing connections may block, which a Watch must
  /// not, so that is left to a thread.
  void enforce_limits() {
    const std::lock_guard lock(mutex_);
    if (failed_ || aborter_.joinable()) return;
    for (Wait* wait : waits_) {
      const bool cancelled = wait->limit.cancellation.cancelled();
      // A carrier has no connection whose end would show that a process which has left sends no more.
      const bool is_in_vain = options.carrier != nullptr && !reason_.empty() &&
                              Clock::now() - std::max(wait->start, explained_at_) >= options.timeout;
      if (!cancelled && !is_in_vain && Clock::now() - wait->start < wait->limit.timeout) continue;
      try {
        aborter_ = std::jthread([this, cancelled] {
          abort(fmt::format("rank {} {}", options.rank, cancelled ? "was cancelled" : "gave up waiting"),
                true);
        });
        wait->over = !is_in_vain;
      } catch (const std::system_error&) {
        // The system has no thread to spare, so the next tick tries again.
        return;
      }
      return;
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> failed_ = false;
  std::string reason_;
  Clock::time_point explained_at_;
  std::list<Wait*> waits_;
  std::vector<std::atomic<Connection>> connections_;
  std::map<Members, ExchangePlan> plans_;
  // These three have threads that use the members above.
  std::optional<Handshake> handshake_;
  std::jthread aborter_;
  std::optional<Watch> watch_;
};

Links::Links(Options options) : state_(std::make_unique<State>(std::move(options))) {}
Links::~Links() = default;

int Links::index() const { return state_->options.index; }
int Links::size() const { return state_->options.size; }
int Links::rank(int index) const { return state_->ranks[index]; }
const std::string& Links::address() const { return state_->addresses[index()]; }
int Links::unreachable() const { return state_->unreachable; }
const ExchangePlan& Links::plan_for(Members members) const { return state_->plan_for(members); }

void Links::connect(const std::string& parent, const WaitLimit& limit) {
  if (size() == 1) return;
  State& state = *state_;
  const WaitLimit patience{state.options.timeout, limit.cancellation};
  const int above = parent_in_broadcast(index());
  if (index() > 0) state.addresses[above] = parent;
  // Each process has a row with its rank and its address. The rows go up the tree, and the whole table comes
  // down.
  const std::size_t row = sizeof(int) + address().size();
  std::vector<std::byte> table(size() * row);
  std::memcpy(&table[index() * row], &state.options.rank, sizeof(int));
  std::memcpy(&table[index() * row + sizeof(int)], address().data(), address().size());
  const auto rows_below = [&](int process) {
    const int count = std::min(process - parent_in_broadcast(process), size() - process);
    return std::span(table).subspan(process * row, count * row);
  };
  const auto move = [&](int peer, auto bytes) {
    Transfers transfers;
    state.post(transfers, peer, kIntroductionTag, bytes, limit.cancellation);
    finish(transfers, patience, "connecting");
  };
  const std::vector<int> children = children_in_broadcast(index(), size());
  try {
    if (index() > 0) state.reach(above, limit.cancellation);
    for (const int child : children) move(child, rows_below(child));
    if (index() > 0) {
      move(above, std::as_bytes(rows_below(index())));
      move(above, std::span(table));
    }
    for (const int child : children) move(child, std::as_bytes(std::span(table)));
  } catch (const DeadlineExceeded&) {
    detail::fail<WorkerLost>("rank {} cannot connect to the others.", state.options.rank);
  }
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == index()) continue;
    std::memcpy(&state.ranks[peer], &table[peer * row], sizeof(int));
    state.addresses[peer].assign(reinterpret_cast<const char*>(&table[peer * row + sizeof(int)]),
                                 row - sizeof(int));
  }
  for (int peer = 1; peer < size(); ++peer) {
    const bool is_same =
        Handshake::host_in(state.addresses[peer]) == Handshake::host_in(state.addresses[peer - 1]);
    state.hosts[peer] = state.hosts[peer - 1] + (is_same ? 0 : 1);
  }
}

void Links::send(Transfers& transfers, int peer, int tag, std::span<const std::byte> bytes,
                 const CancellationToken& cancellation) {
  if (bytes.empty()) return;
  state_->post(transfers, peer, kIntroductionTag + 1 + tag, bytes, cancellation);
  count_bytes_sent(bytes.size() + 2 * kHeaderBytes);
  count_message_sent();
}

void Links::receive(Transfers& transfers, int peer, int tag, std::span<std::byte> bytes,
                    const CancellationToken& cancellation) {
  if (bytes.empty()) return;
  state_->post(transfers, peer, kIntroductionTag + 1 + tag, bytes, cancellation);
  count_bytes_sent(kHeaderBytes);
}

void Links::finish(Transfers& transfers, const WaitLimit& limit, std::string_view purpose) {
  for (const Transfer& transfer : transfers)
    state_->blocking(transfer.peer, &transfer, limit, purpose, [&] { transfer.message->wait(); });
  transfers.clear();
}

bool Links::has_failed() const { return state_->has_failed(); }
void Links::check() const { state_->check(); }
void Links::fail(const std::string& reason) { state_->abort(reason, true); }
void Links::abort(const std::string& reason) { state_->abort(reason, false); }
void Links::explain(const std::string& reason) { state_->explain(reason); }

}  // namespace shoal::detail
