#include "shoal/ensemble.h"

#include "base/fail.h"
#include "base/log.h"
#include "serve/aggregator.h"
#include "serve/members.h"
#include "serve/placed_members.h"

namespace shoal::serve {

using detail::fail;

std::vector<Site> sites_of(const std::vector<Device>& devices) {
  std::vector<Site> sites;
  for (const Device& device : devices) sites.push_back({"/" + device.name()});
  return sites;
}

std::vector<Site> sites_of(const flow::ClusterSpec& cluster, const WaitLimit& limit) {
  const auto workers = cluster.jobs.find("worker");
  if (workers == cluster.jobs.end() || workers->second.empty() || workers->second.front().empty())
    fail(R"(the cluster has no workers. Name them as {{"worker": ["host:port", "host:port"]}}.)");
  const auto target_of = [&](std::size_t task) { return "grpc://" + workers->second[task]; };
  const flow::Session session(flow::Graph([] { return Arrays(); }), {.target = target_of(0), .wait = limit});
  // Each worker's first device comes before any second one, so that few members share a process.
  std::multimap<std::int64_t, Site> by_index;
  for (const std::string& device : session.list_devices()) {
    const DeviceName name = DeviceName::parse(device);
    const auto task = static_cast<std::size_t>(name.task.value_or(0));
    if (name.job == "worker" && task < workers->second.size())
      by_index.emplace(name.index.value_or(0), Site{device, target_of(task)});
  }
  std::vector<Site> sites;
  for (const auto& [index, site] : by_index) sites.push_back(site);
  if (sites.empty())
    fail("the server at {} is of another cluster. Pass the file that it was started with.", target_of(0));
  return sites;
}

struct Ensemble::State {
  Signature signature;
  std::vector<std::string> names;
  WaitLimit wait;
  std::optional<detail::PlacedMembers> graph;
  std::optional<detail::Aggregator> aggregator;
};

Ensemble::Ensemble(const std::vector<Member>& members, const EnsembleOptions& options)
    : state_(std::make_shared<State>()) {
  const std::vector<Member> aligned = detail::align(members);
  state_->signature = aligned.front().signature;
  state_->wait = options.wait;
  for (const Member& member : members) state_->names.push_back(member.name);
  if (options.combine == Combine::vote && state_->signature.labels.empty())
    fail("{} is a regression, which has no labels to vote on. Combine by the mean.", members.front().name);
  if (!(options.member_timeout.count() > 0))
    fail("the members' time-out is not positive. Give it in seconds.");
  EnsembleOptions filled = options;
  filled.log = detail::log_or_default(options.log);
  if (filled.sites.empty()) filled.sites = sites_of(devices());
  if (options.between_graph) {
    state_->aggregator.emplace(aligned, filled);
  } else {
    state_->graph.emplace(aligned, filled.sites, options.combine, options.wait);
  }
}

const Signature& Ensemble::signature() const { return state_->signature; }
const std::vector<std::string>& Ensemble::names() const { return state_->names; }

Prediction Ensemble::operator()(const Array& inputs, const std::optional<WaitLimit>& limit) const {
  const Signature& wanted = state_->signature;
  const Shape& shape = inputs.shape();
  if (inputs.dtype() != wanted.dtype || inputs.size() == 0 || shape.empty() ||
      Shape(shape.begin() + 1, shape.end()) != wanted.shape) {
    fail("the inputs are {}{}, but {} takes one or more rows of {}{}. Convert or reshape them.",
         name_of(inputs.dtype()), to_string(shape), state_->names.front(), name_of(wanted.dtype),
         to_string(wanted.shape));
  }
  const WaitLimit wait = limit.value_or(state_->wait);
  return state_->graph ? (*state_->graph)(inputs, wait) : state_->aggregator.value()(inputs, wait);
}

}  // namespace shoal::serve
