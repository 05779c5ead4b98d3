// flow::Server and flow::ClusterSpec.

#include <set>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "cluster/address.h"
#include "io/decoding.h"
#include "session/remote/task_server.h"

namespace shoal::flow {
namespace {

using detail::fail;

constexpr const char* kFreePort = "127.0.0.1:0";
constexpr std::size_t kMostTasks = 100'000;

/// A list, or as in TensorFlow an object by index, with gaps.
std::vector<std::string> addresses_in(const std::string& job, const nlohmann::json& tasks) {
  if (!tasks.is_object()) return tasks;
  std::vector<std::string> addresses;
  for (const auto& [key, address] : tasks.items()) {
    const auto number = nlohmann::json::parse(key, nullptr, /*allow_exceptions=*/false);
    const std::size_t index = number.is_number_unsigned() ? number.get<std::size_t>() : kMostTasks;
    if (index >= kMostTasks) fail("the job \"{}\" has a task {}. Count them from 0.", job, key);
    addresses.resize(std::max(addresses.size(), index + 1));
    addresses[index] = address;
  }
  return addresses;
}

void check(const ClusterSpec& cluster) {
  std::set<std::string> seen;
  for (const auto& [job, addresses] : cluster.jobs) {
    if (DeviceName::parse("/job:" + job) != DeviceName{job} || job == "*")
      fail("\"{}\" cannot name a job. Use letters, digits and underscores.", job);
    for (const std::string& address : addresses) {
      if (address.empty()) continue;
      detail::NetworkAddress::parse(address);
      if (!seen.insert(address).second)
        fail("two tasks of the cluster are at {}. Give each its own port.", address);
    }
  }
}

/// The library would keep the last of two equal keys.
nlohmann::json parse_with_distinct_keys(std::string_view text) {
  using Event = nlohmann::json::parse_event_t;
  std::vector<std::set<std::string>> keys;
  return nlohmann::json::parse(text, [&](int /*depth*/, Event event, const nlohmann::json& value) {
    if (event == Event::object_start) keys.emplace_back();
    if (event == Event::object_end) keys.pop_back();
    if (event == Event::key && !keys.back().insert(value.get<std::string>()).second)
      fail("the cluster names {} twice. Join the two.", value.dump());
    return true;
  });
}

}  // namespace

ClusterSpec ClusterSpec::from_json(std::string_view json) {
  constexpr const char* kForm = R"(Write it as {"ps": ["host:port"], "worker": ["host:port", "host:port"]}.)";
  ClusterSpec cluster;
  try {
    const auto whole = parse_with_distinct_keys(json);
    const nlohmann::json& jobs = whole.is_object() && whole.contains("cluster") ? whole["cluster"] : whole;
    if (!jobs.is_object() || jobs.empty()) fail("the cluster has no jobs. {}", kForm);
    for (const auto& [job, tasks] : jobs.items()) cluster.jobs[job] = addresses_in(job, tasks);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = error.what();
    fail("the cluster cannot be read: {}. {}", cause.substr(cause.find(' ') + 1), kForm);
  }
  check(cluster);
  return cluster;
}

ClusterSpec ClusterSpec::read(const std::filesystem::path& file) {
  const std::string text = detail::decode_text(detail::InputStream::open(file)).read_rest();
  try {
    return from_json(text);
  } catch (const InvalidArgument& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

Server::Server(const ClusterSpec& cluster, const std::string& job, int task, const ServerOptions& options) {
  check(cluster);
  const auto found = cluster.jobs.find(job);
  if (found == cluster.jobs.end() || task < 0 || task >= std::ssize(found->second) ||
      found->second[task].empty()) {
    fail("the cluster has no task {} in a job \"{}\". It has {}, counted from 0.", task, job,
         detail::join(cluster.jobs, [](const auto& entry) {
           return fmt::format("{} in \"{}\"", entry.second.size(), entry.first);
         }));
  }
  server_ = detail::TaskServer::start({.job = job, .task = task}, found->second[task], options);
  server_->enter(cluster);
}

Server Server::local(const ServerOptions& options) {
  return std::move(local_cluster({{"localhost", 1}}, options).front());
}

std::vector<Server> Server::local_cluster(const std::map<std::string, int>& tasks,
                                          const ServerOptions& options) {
  ClusterSpec cluster;
  std::vector<Server> servers;
  for (const auto& [job, count] : tasks) {
    for (int task = 0; task < count; ++task) {
      servers.push_back(Server(detail::TaskServer::start({.job = job, .task = task}, kFreePort, options)));
      cluster.jobs[job].push_back(servers.back().server_->address());
    }
  }
  check(cluster);
  for (const Server& server : servers) server.server_->enter(cluster);
  return servers;
}

Server::Server(std::unique_ptr<detail::TaskServer> server) : server_(std::move(server)) {}
Server::Server(Server&& other) noexcept = default;
Server& Server::operator=(Server&& other) noexcept = default;
Server::~Server() = default;

std::string Server::target() const { return "grpc://" + server_->address(); }
void Server::stop() { server_->stop(); }
void Server::join(const CancellationToken& token) const { server_->join(token); }

}  // namespace shoal::flow
