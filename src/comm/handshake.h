#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <thread>

#include <sys/socket.h>

#include "base/descriptor.h"
#include "base/function_ref.h"

namespace shoal::detail {

/// Makes one process's TCP connections to the others of its group. Its address holds drawn keys, so that only
/// those who were told the address get in, and any other connection to its port is dropped unheard.
class Handshake {
 public:
  /// Told on another thread of each caller that has the key. It may turn the caller away, or else has to call
  /// `answer` before it uses the socket. It throws nothing.
  using Admit = std::function<void(int peer, const Descriptor& socket, FunctionRef<void()> answer)>;

  /// Listens on a free port of `host` for as long as it lives. Throws if it cannot.
  Handshake(const std::string& host, int index, int size, Admit admit);
  Handshake(const Handshake&) = delete;
  Handshake& operator=(const Handshake&) = delete;
  ~Handshake();

  /// All addresses have one length.
  [[nodiscard]] std::string address() const;
  /// The part of an address that is equal for the processes of one host.
  static std::string host_in(const std::string& address);

  /// A socket that does not block, or none if the peer hung up without an answer. `check` is called every few
  /// milliseconds, and may throw to end the wait.
  [[nodiscard]] Descriptor call(const std::string& address, FunctionRef<void()> check) const;

 private:
  using Key = std::array<char, 16>;

  struct Address {
    sockaddr_storage socket;
    /// A caller shows the first, and the listener answers with the second.
    Key request, answer;
  };

  struct Request {
    Key key;
    std::int32_t index;
  };

  /// A connection that has yet to say who made it.
  struct Caller {
    Descriptor socket;
    std::string said{};
  };

  static Address parse(const std::string& address);
  /// False once the handshake is over.
  bool answer_callers();

  int index_, size_;
  Admit admit_;
  Address own_{};
  Descriptor listener_, stop_;
  std::deque<Caller> callers_;
  std::thread doorkeeper_;
};

}  // namespace shoal::detail
