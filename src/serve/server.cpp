// The routes, and the version that stands behind them.

#include <algorithm>
#include <cctype>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/log.h"
#include "base/secret.h"
#include "io/csv.h"
#include "runtime/backend.h"
#include "serve/generation_calls.h"
#include "serve/messages.h"
#include "serve/replicas.h"
#include "shoal/serve.h"

namespace shoal::serve {
namespace {

using detail::fail;
using detail::HttpRequest;
using detail::HttpResponse;
using detail::HttpStatus;
using detail::ReplicaPool;

constexpr std::string_view kHealth = "/health";
constexpr std::int64_t kLargestBatch = 1 << 16;

ServerOptions checked(ServerOptions options) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  if (options.name.empty() || !std::ranges::all_of(options.name, is_plain))
    fail("\"{}\" cannot name a model in a URL. Use letters, digits, '_', '-' and '.'.", options.name);
  if (options.max_batch < 1 || options.max_batch > kLargestBatch)
    fail("the largest batch is {}. Choose from 1 to {}.", options.max_batch, kLargestBatch);
  if (options.max_queue < 1 || options.max_body < 1 || !(options.timeout.count() > 0))
    fail("the server's queue, body size and time-out have to be positive.");
  options.log = detail::log_or_default(options.log);
  return options;
}

detail::NetworkAddress address_of(const ServerOptions& options) {
  const bool is_ipv6 = options.host.find(':') != std::string::npos && !options.host.starts_with('[');
  return detail::NetworkAddress::resolve(
      fmt::format("{}:{}", is_ipv6 ? '[' + options.host + ']' : options.host, options.port));
}

bool remove_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Removes and returns what comes before the next '/' or ':'.
std::string_view take_segment(std::string_view& path) {
  const std::string_view segment = path.substr(0, path.find_first_of("/:"));
  path.remove_prefix(segment.size());
  return segment;
}

HttpResponse wrong_method(const HttpRequest& request, const char* allowed) {
  HttpResponse response = HttpResponse::error(
      HttpStatus::wrong_method,
      fmt::format("this route does not take {}. Use {}.", detail::quote(request.method), allowed));
  response.allowed = allowed;
  return response;
}

HttpResponse if_read(const HttpRequest& request, HttpResponse response) {
  return request.method == "GET" || request.method == "HEAD" ? std::move(response)
                                                             : wrong_method(request, "GET, HEAD");
}

bool is_openai_route(std::string_view path) {
  return path == detail::kChatRoute || path == detail::kCompletionRoute || path == detail::kModelsRoute;
}

HttpResponse in_form_for(const HttpRequest& request, HttpResponse response) {
  return is_openai_route(request.path) ? detail::in_openai_form(std::move(response)) : std::move(response);
}

struct Version {
  std::int64_t number = 0;
  /// ":predict" or ":generate".
  std::string verb;
  std::string metadata;
  std::unique_ptr<ReplicaPool> pool;
};

}  // namespace

class Server::State {
 public:
  explicit State(const ServerOptions& given)
      : options(checked(given)),
        address(address_of(options)),
        http_({address, static_cast<std::size_t>(options.max_body), options.timeout,
               std::bind_front(&State::screen, this), std::bind_front(&State::handle, this),
               std::bind_front(&detail::ServingMetrics::observe, &metrics),
               std::bind_front(&State::drop_abandoned, this)}) {
    if (!address.is_loopback() && options.token.empty())
      options.log(
          fmt::format("warning: without a token, whoever can reach {} can use the model.", options.host));
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { drain(); }

  void publish(std::int64_t number, const char* verb, std::string metadata,
               std::vector<ReplicaPool::Recipe> recipes, const WaitLimit& limit) {
    replace({number, verb, std::move(metadata),
             std::make_unique<ReplicaPool>(std::move(recipes), options.max_queue, options.log, limit)});
  }

  [[nodiscard]] int port() const { return http_.port(); }

  void drain() {
    draining.cancel();
    http_.drain();
    replace({});
  }

  const ServerOptions options;
  const detail::NetworkAddress address;
  detail::ServingMetrics metrics;
  const CancellationToken draining;

 private:
  /// The old version answers its calls as it ends, outside the lock.
  void replace(Version version) {
    std::unique_lock lock(mutex_);
    const Version old = std::exchange(version_, std::move(version));
    lock.unlock();
  }

  [[nodiscard]] std::optional<HttpResponse> screen(const HttpRequest& request) const {
    if (options.token.empty() || request.path == kHealth) return std::nullopt;
    std::string_view given = request.authorization;
    if ((remove_prefix(given, "Bearer ") || remove_prefix(given, "bearer ")) &&
        detail::same_secret(given, options.token))
      return std::nullopt;
    return in_form_for(
        request, HttpResponse::error(HttpStatus::unauthorized,
                                     "the token is missing or wrong. Send \"Authorization: Bearer TOKEN\"."));
  }

  void handle(HttpRequest request, detail::Respond respond) {
    if (is_openai_route(request.path))
      respond = [plain = std::move(respond)](HttpResponse response) {
        plain(detail::in_openai_form(std::move(response)));
      };
    const std::lock_guard lock(mutex_);
    if (std::optional<HttpResponse> response = answer_at_once(request)) return respond(std::move(*response));
    version_.pool->submit({request.path, std::move(request.body), std::move(respond),
                           std::chrono::steady_clock::now() + options.timeout, request.abandoned});
  }

  void drop_abandoned() {
    ++metrics.abandoned_requests;
    const std::lock_guard lock(mutex_);
    if (version_.pool) version_.pool->drop_abandoned();
  }

  /// Nothing for a request that a replica has to answer.
  [[nodiscard]] std::optional<HttpResponse> answer_at_once(const HttpRequest& request) const {
    const ReplicaPool* const pool = version_.pool.get();
    std::string_view path = request.path;
    if (path == "/metrics" || path == "/monitoring/prometheus/metrics") {
      const detail::ServingMetrics::Gauges gauges{version_.number, pool != nullptr ? pool->ready() : 0,
                                                  pool != nullptr ? pool->waiting() : 0, http_.connections()};
      return if_read(
          request, {.body = metrics.text(options.name, gauges), .content_type = "text/plain; version=0.0.4"});
    }
    if (pool == nullptr)
      return HttpResponse::error(HttpStatus::unavailable, "the model is loading. Try again shortly.");
    if (path == kHealth) {
      return if_read(request, pool->ready() > 0
                                  ? HttpResponse{.body = "{\"status\":\"ok\"}\n"}
                                  : HttpResponse::error(HttpStatus::unavailable, "no replica is running."));
    }
    const auto not_found = [&](std::string_view what) {
      return HttpResponse::error(
          HttpStatus::not_found,
          fmt::format("there is no such {0}. This server has /v1/models/{1}, with /metadata and {2}, "
                      "in version {3}.",
                      what, options.name, version_.verb, version_.number));
    };
    if (is_openai_route(path) && version_.verb == ":generate") {
      if (path == detail::kModelsRoute)
        return if_read(request, {.body = detail::openai_models_answer(options.name)});
      return request.method == "POST" ? std::nullopt : std::optional(wrong_method(request, "POST"));
    }
    if (!remove_prefix(path, "/v1/models/")) return not_found("route");
    if (take_segment(path) != options.name) return not_found("model");
    if (remove_prefix(path, "/versions/") && take_segment(path) != std::to_string(version_.number))
      return not_found("version");
    if (path.empty())
      return if_read(request,
                     {.body = detail::status_answer(version_.number, pool->ready() > 0,
                                                    version_.verb == ":generate" ? options.name : "")});
    if (path == "/metadata") return if_read(request, {.body = version_.metadata});
    if (path != version_.verb) return not_found("route");
    if (request.method != "POST") return wrong_method(request, "POST");
    return std::nullopt;
  }

  /// No call reaches a pool that is ending.
  std::mutex mutex_;
  Version version_;
  /// Last, since its thread uses the rest.
  detail::HttpServer http_;
};

Server::Server(const ServerOptions& options) : state_(std::make_unique<State>(options)) {}
Server::Server(Server&& other) noexcept = default;
Server& Server::operator=(Server&& other) noexcept = default;
Server::~Server() = default;

int Server::port() const { return state_->port(); }

std::string Server::url() const {
  detail::NetworkAddress address = state_->address;
  address.port = port();
  return fmt::format("http://{}/v1/models/{}", address.text(), state_->options.name);
}

void Server::publish(std::int64_t version, const std::vector<Member>& members,
                     const EnsembleOptions& options) {
  std::vector<std::string> names;
  for (const Member& member : members) names.push_back(member.name);
  std::string metadata =
      detail::predict_metadata(state_->options.name, version, joint_signature(members), names);
  std::vector<ReplicaPool::Recipe> recipes;
  const auto add_replica = [&](std::string where, const std::vector<Site>& sites) {
    EnsembleOptions own = options;
    own.sites = sites;
    if (!own.log) own.log = state_->options.log;
    recipes.push_back(
        {std::move(where), [members, own, &state = *state_](const CancellationToken& token) mutable {
           own.wait.cancellation = token;
           return detail::predicting_replica(Ensemble(members, own), state.options.max_batch, state.metrics);
         }});
  };
  const std::vector<Site> sites = options.sites.empty() ? sites_of(devices()) : options.sites;
  if (options.between_graph) {
    add_replica("the members' processes", sites);
  } else {
    for (const Site& site : sites) add_replica(site.device, {site});
  }
  state_->publish(version, ":predict", std::move(metadata), std::move(recipes), options.wait);
}

void Server::publish(std::int64_t version, const models::LanguageModel& model,
                     const std::vector<Device>& devices) {
  const std::vector<Device> chosen = detail::alike_devices("publish", devices);
  const auto make = [model, chosen, &state = *state_](const CancellationToken& replaced) {
    const auto is_ending = [&state, replaced] { return replaced.cancelled() || state.draining.cancelled(); };
    return detail::generating_replica(model, chosen, state.options, is_ending, state.metrics);
  };
  state_->publish(version, ":generate", detail::generate_metadata(state_->options.name, version),
                  {{chosen.front().name(), make}}, {});
}

void Server::drain() { state_->drain(); }

}  // namespace shoal::serve
