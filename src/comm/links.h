#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/exchange_plan.h"
#include "comm/transport.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

struct Transfer {
  std::unique_ptr<Message> message;
  int peer;
};

using Transfers = std::vector<Transfer>;

/// One process's TCP connections to the others of its group, through Gloo. Each is made when it is first
/// needed. Safe on any thread. The first failure closes them all, and from then on every call throws
/// WorkerLost with its reason.
class Links {
 public:
  struct Options {
    /// The numeric address to listen on.
    std::string host;
    int index = 0;
    int size = 1;
    /// What messages call this process. Unlike its index, it stays the same from group to group.
    int rank = 0;
    /// A connection that cannot be made, or that the network stops carrying, fails after this long.
    std::chrono::duration<double> timeout{};
    /// Told the reason when the failure starts here.
    std::function<void(const std::string&)> on_failure{};
    /// If it is given, it carries the messages, between ranks. Gloo then only introduces the processes.
    Transport* carrier = nullptr;
  };

  /// The processes `first`, `first + stride`, ..., numbered from 0.
  struct Members {
    int first, stride, count;

    friend auto operator<=>(const Members&, const Members&) = default;
  };

  /// Starts to listen. From here on the process ignores SIGPIPE, unless it has a handler.
  explicit Links(Options options);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  [[nodiscard]] int index() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int rank(int index) const;

  /// What another process needs to reach this one. It is a secret: whoever has it can connect as a peer.
  [[nodiscard]] const std::string& address() const;
  /// Connects to the process that is `parent_in_broadcast`, and learns all addresses through that tree. So
  /// whoever introduces the processes gives each one address, however many there are. Process 0 needs none.
  void connect(const std::string& parent, const WaitLimit& limit);
  /// The index of a process to which no connection could be made, or -1.
  [[nodiscard]] int unreachable() const;
  /// For collectives among `members`, of which this process is one.
  [[nodiscard]] const ExchangePlan& plan_for(Members members) const;

  /// See Transport. The first message to or from a peer waits for the connection.
  void send(Transfers& transfers, int peer, int tag, std::span<const std::byte> bytes,
            const CancellationToken& cancellation);
  void receive(Transfers& transfers, int peer, int tag, std::span<std::byte> bytes,
               const CancellationToken& cancellation);
  /// Waits for all, and empties the list. `purpose` is for errors.
  void finish(Transfers& transfers, const WaitLimit& limit, std::string_view purpose);

  [[nodiscard]] bool has_failed() const;
  void check() const;
  /// Fails the links here, and reports it.
  void fail(const std::string& reason);
  /// Fails the links for a reason that the others know already.
  void abort(const std::string& reason);
  /// Gives the reason for a failure that is yet to show. What has been sent can still be received.
  void explain(const std::string& reason);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal::detail
