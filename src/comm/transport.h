#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace shoal::detail {

/// A message on its way. Its memory has to outlive it.
class Message {
 public:
  Message() = default;
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;
  virtual ~Message() = default;

  /// Returns once it has gone out or come in, or was aborted. Throws if the transport fails.
  virtual void wait() = 0;
  /// Ends a wait on another thread.
  virtual void abort() = 0;
};

/// Carries bytes between processes. Safe on any thread. Messages from one process under one tag arrive in
/// order, and both sides give the same size.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::unique_ptr<Message> send(int peer, int tag, std::span<const std::byte> bytes) = 0;
  virtual std::unique_ptr<Message> receive(int peer, int tag, std::span<std::byte> bytes) = 0;
};

/// The entry point of an MPI plug-in. It starts MPI, unless the program has, and throws unless this process
/// is `rank` of `size` there. The transport lives as long as the process, and its peers are ranks.
extern "C" Transport* shoal_start_mpi(int rank, int size);

}  // namespace shoal::detail
