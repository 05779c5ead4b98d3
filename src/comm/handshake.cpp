#include "comm/handshake.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <random>
#include <string_view>
#include <system_error>
#include <vector>

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "base/fail.h"
#include "base/secret.h"

namespace shoal::detail {
namespace {

constexpr int kCheckMilliseconds = 10;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
/// Silent connections must not use up the descriptors. A peer that is dropped among them calls again.
constexpr int kMostStrangers = 64;

/// Passes on the result of a system call, unless it failed.
int checked_call(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

std::string_view text_of_bytes(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// A new connection has room for these few bytes, so they go at once or not at all.
bool say(const Descriptor& socket, std::string_view bytes) {
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

/// Adds what has arrived to `heard`, up to `length` bytes in all. False if the connection has ended.
bool hear(const Descriptor& socket, std::string& heard, std::size_t length) {
  std::string more(length - heard.size(), 0);
  const ssize_t count = ::recv(socket.get(), more.data(), more.size(), 0);
  if (count > 0) heard.append(more, 0, count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

void await_socket(const Descriptor& socket, short event, FunctionRef<void()> check) {
  for (pollfd awaited{socket.get(), event, 0}; ::poll(&awaited, 1, kCheckMilliseconds) <= 0;) check();
}

}  // namespace

Handshake::Handshake(const std::string& host, int index, int size, Admit admit)
    : index_(index), size_(size), admit_(std::move(admit)), stop_(checked_call(::eventfd(0, EFD_CLOEXEC))) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), "0", &hints, &found); error != 0)
    throw Error(::gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> candidates(found, ::freeaddrinfo);
  for (;; found = found->ai_next) {
    listener_ = Descriptor(::socket(found->ai_family, SOCK_STREAM | kSocketFlags, 0));
    const int bound = listener_.get() < 0 ? -1 : ::bind(listener_.get(), found->ai_addr, found->ai_addrlen);
    if (bound == 0) break;
    if (found->ai_next == nullptr) checked_call(bound);
  }
  checked_call(::listen(listener_.get(), SOMAXCONN));
  socklen_t length = sizeof own_.socket;
  checked_call(::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&own_.socket), &length));
  std::random_device random;
  for (Key* key : {&own_.request, &own_.answer})
    std::ranges::generate(*key, [&] { return static_cast<char>(random()); });
  doorkeeper_ = std::thread([this] {
    while (answer_callers()) {
    }
  });
}

Handshake::~Handshake() {
  ::eventfd_write(stop_.get(), 1);
  doorkeeper_.join();
}

std::string Handshake::address() const { return std::string(text_of_bytes(own_)); }

Handshake::Address Handshake::parse(const std::string& address) {
  Address parsed{};
  if (address.size() != sizeof parsed) throw Error("internal error: another worker sent a malformed address");
  std::memcpy(&parsed, address.data(), sizeof parsed);
  return parsed;
}

std::string Handshake::host_in(const std::string& address) {
  sockaddr_storage socket = parse(address).socket;
  // Both families have the port in this place.
  reinterpret_cast<sockaddr_in&>(socket).sin_port = 0;
  return std::string(text_of_bytes(socket));
}

Descriptor Handshake::call(const std::string& address, FunctionRef<void()> check) const {
  const Address peer = parse(address);
  Descriptor socket(checked_call(::socket(peer.socket.ss_family, SOCK_STREAM | kSocketFlags, 0)));
  const int begun =
      ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&peer.socket), sizeof peer.socket);
  if (errno != EINPROGRESS) checked_call(begun);
  await_socket(socket, POLLOUT, check);
  int error = 0;
  socklen_t length = sizeof error;
  checked_call(::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length));
  if (error != 0) throw std::system_error(error, std::generic_category());
  if (!say(socket, text_of_bytes(Request{peer.request, index_}))) return Descriptor();
  std::string answer;
  while (answer.size() < sizeof(Key)) {
    await_socket(socket, POLLIN, check);
    if (!hear(socket, answer, sizeof(Key))) return Descriptor();
  }
  if (!same_secret(answer, text_of_bytes(peer.answer))) throw Error("another program has the worker's port");
  return socket;
}

bool Handshake::answer_callers() {
  std::vector<pollfd> awaited{{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const Caller& caller : callers_) awaited.push_back({caller.socket.get(), POLLIN, 0});
  ::poll(awaited.data(), awaited.size(), -1);
  if (awaited.front().revents != 0) return false;
  if (Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, kSocketFlags)); socket.get() >= 0) {
    callers_.push_back({std::move(socket)});
  } else if (errno == EMFILE || errno == ENFILE) {
    // The caller waits in the queue, until a descriptor is free or it gives up.
    ::poll(awaited.data(), 1, kCheckMilliseconds);
  }
  for (Caller& caller : std::exchange(callers_, {})) {
    if (!hear(caller.socket, caller.said, sizeof(Request))) continue;
    if (caller.said.size() < sizeof(Request)) {
      callers_.push_back(std::move(caller));
      continue;
    }
    Request request{};
    std::memcpy(&request, caller.said.data(), sizeof request);
    if (same_secret(text_of_bytes(request.key), text_of_bytes(own_.request)) && request.index >= 0 &&
        request.index < size_)
      admit_(request.index, caller.socket, [&] { say(caller.socket, text_of_bytes(own_.answer)); });
  }
  if (std::ssize(callers_) > size_ + kMostStrangers) callers_.pop_front();
  return true;
}

}  // namespace shoal::detail
