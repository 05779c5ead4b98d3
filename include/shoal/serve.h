#pragma once

// Serving a model over HTTP, with TensorFlow Serving's REST API, and for text with OpenAI's.

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shoal/ensemble.h"
#include "shoal/pretrained.h"

namespace shoal::serve {

struct ServerOptions {
  /// In the routes: /v1/models/NAME.
  std::string name = "model";
  std::string host = "127.0.0.1";
  /// 0 takes a free one.
  int port = 8501;
  /// If set, every route but /health needs "Authorization: Bearer TOKEN".
  std::string token{};
  /// The most rows in one forward pass, or texts under way. For rows, this size and the powers of two below
  /// it are compiled.
  std::int64_t max_batch = 64;
  /// The most requests that wait for a replica. More get 503.
  std::int64_t max_queue = 1024;
  /// In bytes. A larger request gets 413.
  std::int64_t max_body = std::int64_t{8} << 20;
  /// How long a connection may be idle, a request take to arrive, and its answer to be made or read.
  Seconds timeout{60};
  /// Called on any thread.
  Log log{};
};

/// Listens from the start, and answers 503 until a version is published. Use it from one thread at a time.
class Server {
 public:
  explicit Server(const ServerOptions& options = {});
  Server(Server&& other) noexcept;
  Server& operator=(Server&& other) noexcept;
  /// Drains.
  ~Server();

  [[nodiscard]] int port() const;
  /// "http://127.0.0.1:8501/v1/models/NAME".
  [[nodiscard]] std::string url() const;

  // These load and compile while the version before goes on serving, and return once that has answered its
  // last request. If they throw, it stays.

  /// Each site gets a replica of all members. Between graphs, the members share the sites out instead.
  void publish(std::int64_t version, const std::vector<Member>& members, const EnsembleOptions& options = {});
  /// For :generate and the routes of OpenAI. All requests share the steps of one `TextGenerator` on
  /// `devices`. None means all.
  void publish(std::int64_t version, const models::LanguageModel& model,
               const std::vector<Device>& devices = {});

  /// Stops listening, and returns once the requests under way are answered.
  void drain();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal::serve
