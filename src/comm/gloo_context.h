#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "base/descriptor.h"
#include "comm/transport.h"

namespace gloo::transport {
class Context;
class Device;
}  // namespace gloo::transport

namespace shoal::detail {

/// Gloo's TCP transport, on connections that are made outside it. Left to itself, Gloo would take the first
/// connection to a port for the peer's, whoever made it. Here it listens on no port. Safe on any thread.
class GlooContext final : public Transport {
 public:
  GlooContext(int index, int size);

  /// Gives Gloo the connection to `peer`, which must not block, unless the context is closed already. The
  /// connection fails once the network has not carried it for `timeout`.
  void attach(int peer, const Descriptor& socket, std::chrono::duration<double> timeout);
  // These need the peer's connection.
  std::unique_ptr<Message> send(int peer, int tag, std::span<const std::byte> bytes) override;
  std::unique_ptr<Message> receive(int peer, int tag, std::span<std::byte> bytes) override;
  /// Resets all connections.
  void close();

 private:
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::mutex mutex_;
  std::vector<int> attached_;
  bool is_closed_ = false;
};

}  // namespace shoal::detail
