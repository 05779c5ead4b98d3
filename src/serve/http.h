#pragma once

// An HTTP/1.1 server on one thread. A connection costs no thread, and each of its waits has a deadline.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "cluster/address.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

enum class HttpStatus : std::uint16_t {
  ok = 200,
  bad_request = 400,
  unauthorized = 401,
  not_found = 404,
  wrong_method = 405,
  too_slow = 408,
  too_large = 413,
  headers_too_large = 431,
  failed = 500,
  unavailable = 503,
  timed_out = 504,
};

struct HttpRequest {
  std::string method, path, authorization;
  std::string body{};
  /// Cancelled if the client goes before it has its answer.
  CancellationToken abandoned{};
};

struct HttpResponse {
  /// {"error": message}
  static HttpResponse error(HttpStatus status, std::string_view message);

  HttpStatus status = HttpStatus::ok;
  std::string body{};
  const char* content_type = "application/json";
  /// For `wrong_method`.
  const char* allowed = "";
  /// Whether more of the body follows, in responses of which only the body and this count. An error among
  /// those becomes the last event of the stream.
  bool continues = false;
};

/// To call until a response does not continue, on any thread, while the server lives.
using Respond = std::function<void(HttpResponse)>;

/// The functions run on the server's thread, and must not wait.
struct HttpOptions {
  NetworkAddress address;
  std::size_t max_body = 0;
  std::chrono::duration<double> timeout{};
  /// May answer before the body is read.
  std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
  std::function<void(HttpRequest, Respond)> handle;
  /// Sees every answer, with the time since its request's header came.
  std::function<void(HttpStatus, std::chrono::duration<double>)> observe;
  /// Called after a request's `abandoned` token is cancelled.
  std::function<void()> on_abandoned;
};

class HttpServer {
 public:
  /// Throws if it cannot listen.
  explicit HttpServer(HttpOptions options);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  [[nodiscard]] int port() const;
  /// Only for the functions of `HttpOptions`.
  [[nodiscard]] std::size_t connections() const;
  /// Stops listening, and returns once every request that has begun has its answer.
  void drain();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace shoal::detail
