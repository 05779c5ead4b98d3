#include "cluster/launchers.h"

#include <charconv>
#include <cmath>
#include <map>

#include <nlohmann/json.hpp>
#include <sys/socket.h>

#include "base/environment.h"
#include "base/fail.h"
#include "io/file.h"

namespace shoal::detail {
namespace {

using Found = std::optional<Placement>;

constexpr Seconds kDefaultTimeout{30};

/// Nothing unless both variables are set.
Found from_variables(const char* launcher, const char* rank, const char* workers, const char* local_workers) {
  if (environment(rank).empty() || environment(workers).empty()) return std::nullopt;
  return Placement{launcher, workers, environment_count(rank, 0).value(),
                   environment_count(workers, 1).value(), environment_count(local_workers, 1).value_or(0)};
}

/// For launchers that name no port: one that all ranks of the job arrive at, below those that Linux hands
/// out.
std::string address_for_job(const Placement& placement, const std::string& host) {
  constexpr unsigned long kFirstPort = 20000;
  constexpr unsigned long kPorts = 12000;
  Checksum checksum;
  checksum.add_text(placement.job);
  return fmt::format("{}:{}", host, kFirstPort + std::stoul(checksum.hex(), nullptr, 16) % kPorts);
}

bool on_one_host(const Placement& placement) { return placement.local_workers == placement.workers; }

Found from_shoal() {
  Found found = from_variables("shoal launch", "SHOAL_RANK", "SHOAL_WORKERS", "SHOAL_LOCAL_WORKERS");
  if (!found) return found;
  const std::optional<int> restarts = environment_count("SHOAL_RESTARTS", 0);
  found->hosted = restarts.has_value();
  found->restarts = restarts.value_or(0);
  found->entry = environment("SHOAL_STANDBY");
  found->server = environment_count("SHOAL_SERVER", 0);
  return found;
}

Found from_torchrun() {
  Found found = from_variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE");
  const std::string host = environment("MASTER_ADDR");
  if (!found || host.empty() || environment("MASTER_PORT").empty()) return found;
  // torchrun itself listens at the port that it names.
  const int port =
      environment_count("MASTER_PORT", 1).value() + (environment("TORCHELASTIC_RUN_ID").empty() ? 0 : 1);
  found->coordinator = fmt::format("{}:{}", on_one_host(*found) ? "127.0.0.1" : host, port);
  return found;
}

Found from_tf_config() {
  const std::string text = environment("TF_CONFIG");
  if (text.empty()) return std::nullopt;
  try {
    const auto config = nlohmann::json::parse(text);
    if (!config.contains("cluster")) return std::nullopt;
    using Hosts = std::vector<std::string>;
    // Older programs call the chief "master".
    const std::string chief = config.at("cluster").contains("chief") ? "chief" : "master";
    Hosts hosts = config.at("cluster").value(chief, Hosts());
    const auto chiefs = static_cast<int>(hosts.size());
    for (std::string& host : config.at("cluster").value("worker", Hosts())) hosts.push_back(std::move(host));
    const std::string type = config.at("task").at("type");
    const int index = config.at("task").at("index");
    if (type == "evaluator")
      return Placement{.launcher = "TF_CONFIG", .size_variable = "TF_CONFIG", .is_evaluator = true};
    const Hosts servers = config.at("cluster").value("ps", Hosts());
    const auto workers = static_cast<int>(hosts.size());
    const std::map<std::string, std::int64_t> counts{
        {chief, chiefs}, {"worker", workers - chiefs}, {"ps", std::ssize(servers)}};
    if (index < 0 || !counts.contains(type) || index >= counts.at(type) || hosts.empty()) {
      fail(
          "TF_CONFIG makes this process {} {}, which is not among its cluster's chief, workers and their ps. "
          "Start only those.",
          type, index);
    }
    Placement placement{.launcher = "TF_CONFIG",
                        .size_variable = "TF_CONFIG",
                        .workers = workers,
                        .coordinator = hosts.front(),
                        .servers = static_cast<int>(servers.size())};
    if (type == "ps") {
      placement.server = index;
      placement.server_address = servers[index];
    } else {
      placement.rank = index + (type == "worker" ? chiefs : 0);
    }
    return placement;
  } catch (const nlohmann::json::exception& error) {
    fail(
        R"(TF_CONFIG cannot be read: {}. Write it as {{"cluster": {{"worker": ["host:port", ...]}}, "task": {{"type": "worker", "index": 0}}}}.)",
        error.what());
  }
}

Found from_mpirun() {
  Found found =
      from_variables("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!found) return found;
  found->job = environment("PMIX_NAMESPACE") + environment("OMPI_MCA_ess_base_jobid");
  if (on_one_host(*found)) found->coordinator = address_for_job(*found, "127.0.0.1");
  return found;
}

Found from_mpich() {
  // srun sets the first two as well, but knows more of the job.
  if (environment("MPI_LOCALNRANKS").empty() && !environment("SLURM_STEP_NUM_TASKS").empty())
    return std::nullopt;
  Found found = from_variables("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
  if (!found || !on_one_host(*found)) return found;
  // The variables name no job, but the ranks of a host all talk to one process manager.
  ucred manager{};
  socklen_t length = sizeof manager;
  if (::getsockopt(environment_count("PMI_FD", 0).value_or(-1), SOL_SOCKET, SO_PEERCRED, &manager, &length) !=
      0)
    return found;
  found->job = fmt::format("pmi{}", manager.pid);
  found->coordinator = address_for_job(*found, "127.0.0.1");
  return found;
}

/// "gpu[03-05,9]-ib,cpu7" starts with "gpu03-ib".
std::string first_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

Found from_srun() {
  // The script of a batch job has a rank too, but only a step has a number of tasks.
  Found found = from_variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "");
  if (!found) return found;
  found->job = environment("SLURM_JOB_ID") + "." + environment("SLURM_STEP_ID");
  if (environment_count("SLURM_STEP_NUM_NODES", 1) == 1) found->local_workers = found->workers;
  const std::string host = on_one_host(*found) ? "127.0.0.1" : first_host(environment("SLURM_STEP_NODELIST"));
  if (!host.empty()) found->coordinator = address_for_job(*found, host);
  return found;
}

}  // namespace

std::optional<Placement> find_placement(const distributed::JobOptions& options) {
  if (options.rank.has_value() != options.workers.has_value())
    fail("initialize: only one of rank and workers is set. Set both, or leave both to the launcher.");
  Found found;
  if (options.rank) found = Placement{"initialize", "", *options.rank, *options.workers};
  // Launchers that can run inside another come first.
  for (Found (*read)() : {from_shoal, from_torchrun, from_tf_config, from_mpirun, from_mpich, from_srun}) {
    if (!found) found = read();
  }
  if (!found || found->is_evaluator) return found;
  if (found->rank < 0 || found->rank >= found->workers) {
    fail("{} gives this process rank {} of {} workers. Count ranks from 0.", found->launcher, found->rank,
         found->workers);
  }
  if (found->workers == 1 && !found->hosted && found->servers == 0) return std::nullopt;
  for (const std::string& address : {environment("SHOAL_COORDINATOR"), options.coordinator}) {
    if (!address.empty()) found->coordinator = address;
  }
  if (found->coordinator.empty()) {
    fail(
        "{} starts {} workers, but does not say where rank 0 is. Set SHOAL_COORDINATOR=HOST:PORT for all of "
        "them.",
        found->launcher, found->workers);
  }
  return found;
}

std::string why_others_are_expected(const Placement& placement) {
  if (placement.hosted) return "";
  if (placement.size_variable.empty())
    return fmt::format(" The program asked for {} workers.", placement.workers);
  return fmt::format(
      " {0} says that {1} has started {2} workers, of which this is rank {3}. To train alone, unset {0}.",
      placement.size_variable,
      placement.size_variable == placement.launcher ? "the cluster" : placement.launcher, placement.workers,
      placement.rank);
}

distributed::Security security_from(distributed::Security given) {
  if (given.token.empty()) given.token = environment("SHOAL_TOKEN");
  if (given.certificate.empty()) given.certificate = environment("SHOAL_TLS_CERT");
  if (given.key.empty()) given.key = environment("SHOAL_TLS_KEY");
  if (given.authority.empty()) given.authority = environment("SHOAL_TLS_CA");
  if (given.authority.empty()) given.authority = given.certificate;
  return given;
}

Seconds timeout_from(std::optional<Seconds> given) {
  const std::string text = environment("SHOAL_TIMEOUT");
  double seconds = given.value_or(kDefaultTimeout).count();
  const char* const end = text.data() + text.size();
  if (!given && !text.empty() &&
      std::from_chars(text.data(), end, seconds) != std::from_chars_result{end, {}})
    fail("SHOAL_TIMEOUT is \"{}\". Set it to a number of seconds, or unset it.", text);
  if (!std::isfinite(seconds) || seconds < 1)
    fail("the time-out for heartbeats is {} s. Use 1 s or more.", seconds);
  return Seconds(seconds);
}

int min_workers_from(std::optional<int> given) {
  if (given && *given < 1) fail("min_workers is {}. Use 1 or more.", *given);
  return given ? *given : environment_count("SHOAL_MIN_WORKERS", 1).value_or(1);
}

}  // namespace shoal::detail
