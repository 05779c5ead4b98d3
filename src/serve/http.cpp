#include "serve/http.h"

#include <algorithm>
#include <list>
#include <thread>
#include <tuple>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/fail.h"
#include "base/text.h"

namespace shoal::detail {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;
using Tcp = asio::ip::tcp;

constexpr std::chrono::milliseconds kTick{100};
/// For a client to finish sending what was refused, or its next request during a drain.
constexpr std::chrono::milliseconds kGrace{500};
constexpr std::size_t kLargestHeader = std::size_t{16} << 10;
/// Bodies up to this size are always read, so large uploads that stall cannot shut them out.
constexpr std::size_t kSmallBody = std::size_t{64} << 10;
/// All bodies together take at most this many times the largest.
constexpr std::size_t kBodyBudget = 32;
constexpr std::size_t kMostConnections = 4096;
/// How every answer starts.
constexpr std::string_view kAnswerStart = "HTTP/1.1 ";

/// A quarter of the descriptors is left for models, members and clusters.
std::size_t connection_limit() {
  rlimit files{};
  return ::getrlimit(RLIMIT_NOFILE, &files) == 0
             ? std::min<std::size_t>(files.rlim_cur / 4 * 3, kMostConnections)
             : kMostConnections;
}

/// A member's process must not keep a socket open.
void close_on_exec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

class Connection;
using Connections = std::list<std::shared_ptr<Connection>>;

/// What the connections of a server share.
struct SharedState {
  HttpOptions options;
  asio::io_context events{1};
  /// The one that has gone longest without a request first.
  Connections connections{};
  std::size_t body_bytes = 0;
  bool draining = false;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(SharedState& shared, Tcp::socket socket) : shared_(shared), socket_(std::move(socket)) {
    ErrorCode ignored;
    std::ignore = socket_.set_option(Tcp::no_delay(true), ignored);
    close_on_exec(socket_.native_handle());
    buffer_.reserve(kLargestHeader);
  }

  void start() {
    place_ = shared_.connections.insert(shared_.connections.end(), shared_from_this());
    await_request();
  }

  [[nodiscard]] bool is_being_answered() const {
    return phase_ == Phase::handling || phase_ == Phase::streaming;
  }

  void expire(Clock::time_point now) {
    if (phase_ == Phase::handling) return look_for_client();
    if (phase_ == Phase::streaming) {
      const bool is_stuck = !output_.empty() && now - since_ > shared_.options.timeout;
      if (is_stuck || socket_shows(POLLHUP | POLLERR)) abandon();
      return;
    }
    const bool is_idle = phase_ == Phase::header && buffer_.size() == 0 && !parser_.value().got_some();
    const bool is_over =
        now - since_ >
        (phase_ == Phase::lingering || (is_idle && shared_.draining) ? kGrace : shared_.options.timeout);
    if (!is_over) return;
    if (phase_ != Phase::body) return close();
    ErrorCode ignored;
    std::ignore = socket_.cancel(ignored);
    refuse(HttpStatus::too_slow, "the request took too long to arrive. Send it at once.");
  }

  void close() {
    if (std::exchange(phase_, Phase::closed) == Phase::closed) return;
    ErrorCode ignored;
    std::ignore = socket_.close(ignored);
    count_body(0);
    shared_.connections.erase(place_);
  }

 private:
  enum class Phase : std::uint8_t { header, body, handling, streaming, writing, lingering, closed };

  void enter(Phase phase) {
    phase_ = phase;
    since_ = Clock::now();
  }

  /// A completion handler that does nothing once the phase is over.
  auto then(void (Connection::*next)(ErrorCode)) {
    return [self = shared_from_this(), next, phase = phase_](ErrorCode error, std::size_t /*bytes*/) {
      if (self->phase_ == phase) (self.get()->*next)(error);
    };
  }

  [[nodiscard]] bool socket_shows(int events) {
    pollfd watched{socket_.native_handle(), POLLRDHUP, 0};
    return ::poll(&watched, 1, 0) == 1 && (watched.revents & events) != 0;
  }

  /// Abandons the request if its client has gone. A client that has only closed its sending side still waits,
  /// and looks the same until it is sent something: the system of one that has gone then resets the
  /// connection.
  void look_for_client() {
    if (!socket_shows(POLLRDHUP | POLLHUP | POLLERR)) return;
    if (sent_early_ < kAnswerStart.size() &&
        ::send(socket_.native_handle(), &kAnswerStart[sent_early_], 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1)
      ++sent_early_;
    if (socket_shows(POLLHUP | POLLERR)) abandon();
  }

  void abandon() {
    request_.abandoned.cancel();
    shared_.options.on_abandoned();
    close();
  }

  void count_body(std::size_t bytes) { shared_.body_bytes += bytes - std::exchange(body_bytes_, bytes); }

  void await_request() {
    enter(Phase::header);
    parser_.emplace();
    parser_->header_limit(kLargestHeader);
    parser_->body_limit(shared_.options.max_body);
    http::async_read_some(socket_, buffer_, *parser_, then(&Connection::on_header));
  }

  void on_header(ErrorCode error) {
    arrived_ = Clock::now();
    request_ = {};
    if (error) return give_up(error);
    auto& parser = parser_.value();
    if (!parser.is_header_done())
      return http::async_read_some(socket_, buffer_, parser, then(&Connection::on_header));
    shared_.connections.splice(shared_.connections.end(), shared_.connections, place_);
    const auto& header = parser.get();
    const auto target = header.target();
    request_ = {std::string(header.method_string()), std::string(target.substr(0, target.find('?'))),
                std::string(header[http::field::authorization])};
    if (const std::optional<HttpResponse> answer = shared_.options.screen(request_)) return send(*answer);
    enter(Phase::body);
    parser.eager(true);
    if (parser.content_length().value_or(0) > kSmallBody) buffer_.reserve(kSmallBody);
    if (!boost::beast::iequals(header[http::field::expect], "100-continue")) return on_body({});
    output_ = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(socket_, asio::buffer(output_), then(&Connection::on_body));
  }

  void on_body(ErrorCode error) {
    if (error) return give_up(error);
    auto& parser = parser_.value();
    count_body(parser.get().body().size());
    if (body_bytes_ > kSmallBody && shared_.body_bytes > kBodyBudget * shared_.options.max_body)
      return refuse(HttpStatus::unavailable, "the server holds too many large requests. Try again shortly.");
    if (!parser.is_done()) return http::async_read_some(socket_, buffer_, parser, then(&Connection::on_body));
    enter(Phase::handling);
    HttpRequest request = request_;
    request.body = std::move(parser.get().body());
    // Only the server's thread may hold a connection, since the last holder closes it.
    shared_.options.handle(std::move(request),
                           [&events = shared_.events, weak = weak_from_this()](HttpResponse response) {
                             asio::post(events, [weak, response = std::move(response)] {
                               if (const auto self = weak.lock(); self && self->is_being_answered())
                                 self->send(response);
                             });
                           });
  }

  void give_up(ErrorCode error) {
    if (error == http::error::body_limit) {
      refuse(HttpStatus::too_large, fmt::format("the request is larger than {}. Send fewer rows at a time.",
                                                format_bytes(shared_.options.max_body)));
    } else if (error == http::error::header_limit) {
      refuse(HttpStatus::headers_too_large,
             fmt::format("the headers are larger than {}.", format_bytes(kLargestHeader)));
    } else if (error.category() == make_error_code(http::error::bad_method).category() &&
               error != http::error::end_of_stream) {
      refuse(HttpStatus::bad_request, fmt::format("this is no HTTP/1.1 request: {}.", error.message()));
    } else {
      close();
    }
  }

  void refuse(HttpStatus status, std::string_view message) { send(HttpResponse::error(status, message)); }

  void send(const HttpResponse& response) {
    if (phase_ == Phase::streaming) return send_part(response);
    const auto& parser = parser_.value();
    // A client of HTTP/1.0 knows no chunks, and takes the end of the connection for that of the stream.
    constexpr unsigned kFirstWithChunks = 11;
    is_chunked_ = response.continues && parser.get().version() >= kFirstWithChunks;
    keeps_alive_ =
        parser.is_done() && parser.keep_alive() && !shared_.draining && (is_chunked_ || !response.continues);
    shared_.options.observe(response.status, Clock::now() - arrived_);
    const auto code = static_cast<unsigned>(response.status);
    output_ = fmt::format("{}{} {}\r\nContent-Type: {}\r\nConnection: {}\r\n",
                          kAnswerStart.substr(std::exchange(sent_early_, 0)), code,
                          std::string(http::obsolete_reason(http::int_to_status(code))),
                          response.content_type, keeps_alive_ ? "keep-alive" : "close");
    output_ += response.continues ? "Cache-Control: no-cache\r\n"
                                  : fmt::format("Content-Length: {}\r\n", response.body.size());
    if (is_chunked_) output_ += "Transfer-Encoding: chunked\r\n";
    if (response.status == HttpStatus::unauthorized) output_ += "WWW-Authenticate: Bearer\r\n";
    if (response.status == HttpStatus::unavailable) output_ += "Retry-After: 1\r\n";
    if (response.status == HttpStatus::wrong_method)
      output_ += fmt::format("Allow: {}\r\n", response.allowed);
    output_ += "X-Content-Type-Options: nosniff\r\n\r\n";
    if (response.continues) {
      enter(Phase::streaming);
      unwritten_ = std::exchange(output_, "");
      return send_part(response);
    }
    if (request_.method != "HEAD") output_ += response.body;
    enter(Phase::writing);
    asio::async_write(socket_, asio::buffer(output_), then(&Connection::on_written));
  }

  void send_part(const HttpResponse& part) {
    const std::string body = part.status == HttpStatus::ok ? part.body : "data: " + part.body + '\n';
    if (!body.empty()) unwritten_ += is_chunked_ ? fmt::format("{:x}\r\n{}\r\n", body.size(), body) : body;
    has_last_part_ = !part.continues;
    if (has_last_part_ && is_chunked_) unwritten_ += "0\r\n\r\n";
    if (output_.empty()) on_part_written({});
  }

  /// One write is under way at a time, while later parts gather.
  void on_part_written(ErrorCode error) {
    if (error) return abandon();
    output_ = std::exchange(unwritten_, "");
    enter(has_last_part_ ? Phase::writing : Phase::streaming);
    if (has_last_part_ || !output_.empty())
      asio::async_write(socket_, asio::buffer(output_),
                        then(has_last_part_ ? &Connection::on_written : &Connection::on_part_written));
  }

  void on_written(ErrorCode error) {
    count_body(0);
    if (output_.capacity() > kSmallBody) std::string().swap(output_);
    if (error) return close();
    if (keeps_alive_) return await_request();
    // Closing with unread input would reset the connection, and the client might never see the answer.
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, error);
    parser_.reset();
    buffer_.clear();
    enter(Phase::lingering);
    discard(error);
  }

  void discard(ErrorCode error) {
    if (error) return close();
    socket_.async_read_some(buffer_.prepare(buffer_.capacity()), then(&Connection::discard));
  }

  SharedState& shared_;
  Connections::iterator place_;
  Tcp::socket socket_;
  boost::beast::flat_buffer buffer_{kSmallBody};
  std::optional<http::request_parser<http::string_body>> parser_;
  /// Without its body.
  HttpRequest request_;
  /// What is being written, and of a stream what is to follow.
  std::string output_, unwritten_;
  Phase phase_ = Phase::header;
  Clock::time_point since_, arrived_;
  std::size_t body_bytes_ = 0;
  /// How much of `kAnswerStart` the client has already.
  std::size_t sent_early_ = 0;
  bool keeps_alive_ = false, is_chunked_ = false, has_last_part_ = false;
};

}  // namespace

class HttpServer::Listener {
 public:
  explicit Listener(HttpOptions options) : shared_{std::move(options)} {
    const NetworkAddress& address = shared_.options.address;
    try {
      const Tcp::endpoint wanted(asio::ip::make_address(address.numeric), address.port);
      acceptor_.open(wanted.protocol());
      close_on_exec(acceptor_.native_handle());
      acceptor_.set_option(Tcp::acceptor::reuse_address(true));
      acceptor_.bind(wanted);
      acceptor_.listen();
      acceptor_.non_blocking(true);
      port_ = acceptor_.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen at {}: {}. Use an address of this host, with a free port.", address.text(),
           error.code().message());
    }
    await_clients();
    tick();
  }

  void start() {
    thread_ = std::jthread([this] { shared_.events.run(); });
  }
  [[nodiscard]] int port() const { return port_; }
  [[nodiscard]] std::size_t connections() const { return shared_.connections.size(); }

  void drain() {
    if (!thread_.joinable()) return;
    asio::post(shared_.events, [this] {
      shared_.draining = true;
      accept_waiting();
      ErrorCode ignored;
      std::ignore = acceptor_.close(ignored);
    });
    thread_.join();
  }

 private:
  void await_clients() {
    is_accepting_ = true;
    acceptor_.async_wait(Tcp::acceptor::wait_read, [this](ErrorCode error) {
      is_accepting_ = false;
      if (!error && !shared_.draining && accept_waiting()) await_clients();
    });
  }

  /// False if the system refused, as for lack of descriptors. The next tick tries again.
  bool accept_waiting() {
    while (true) {
      ErrorCode error;
      Tcp::socket socket = acceptor_.accept(error);
      if (error) return error == asio::error::would_block;
      if (shared_.connections.size() < most_ || evict())
        std::make_shared<Connection>(shared_, std::move(socket))->start();
    }
  }

  bool evict() {
    const auto oldest = std::ranges::find_if_not(shared_.connections, &Connection::is_being_answered);
    if (oldest == shared_.connections.end()) return false;
    std::shared_ptr(*oldest)->close();
    return true;
  }

  void tick() {
    const Clock::time_point now = Clock::now();
    for (auto next = shared_.connections.begin(); next != shared_.connections.end();)
      std::shared_ptr(*next++)->expire(now);
    if (shared_.draining && shared_.connections.empty()) return;
    if (!shared_.draining && !is_accepting_ && accept_waiting()) await_clients();
    timer_.expires_after(kTick);
    timer_.async_wait([this](ErrorCode /*error*/) { tick(); });
  }

  SharedState shared_;
  const std::size_t most_ = connection_limit();
  Tcp::acceptor acceptor_{shared_.events};
  asio::steady_timer timer_{shared_.events};
  int port_ = 0;
  bool is_accepting_ = false;
  std::jthread thread_;
};

HttpServer::HttpServer(HttpOptions options) : listener_(std::make_unique<Listener>(std::move(options))) {
  listener_->start();
}
HttpServer::~HttpServer() { drain(); }
int HttpServer::port() const { return listener_->port(); }
std::size_t HttpServer::connections() const { return listener_->connections(); }
void HttpServer::drain() { listener_->drain(); }

}  // namespace shoal::detail
