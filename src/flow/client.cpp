// Arithmetic is traced for known extents. Those of feeds are known before a run. Where they come from an op,
// such as a dequeue of a short batch, the run goes in stages: it fetches what that op gives, and feeds it to
// the rest.

#include "flow/client.h"

#include <algorithm>

#include "base/fail.h"
#include "base/log.h"
#include "ops/storage.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

using Port = Client::Port;
constexpr const char* kOtherRun = "another run of this session to reach its master";

ValueIds values_at(const Variant& variant, const std::vector<Port>& ports) {
  ValueIds values;
  for (const Port port : ports) values.push_back(variant.ports[port]);
  return values;
}

std::vector<Port> keys_of(const std::map<Port, data::Value>& given) {
  std::vector<Port> ports;
  for (const auto& [port, value] : given) ports.push_back(port);
  return ports;
}

/// Adds what `given` says to `extents`. Returns the first value whose extents the run needs, and has to
/// compute.
std::optional<ValueId> learn_extents(const Variant& variant, const std::vector<bool>& needed,
                                     const std::map<Port, data::Value>& given, Extents& extents) {
  const Graph& graph = variant.flow.graph;
  // Any arithmetic that was traced later may have used an extent, without reading the value.
  std::size_t end = needed.size();
  while (end > 0 && (!needed[end - 1] || is_host_op(graph.nodes()[end - 1]))) --end;
  std::optional<ValueId> missing;
  for (std::size_t ordinal = 0; ordinal < variant.shaping.size() && variant.shaping[ordinal] < end;
       ++ordinal) {
    const ValueId open = graph.nodes()[variant.shaping[ordinal]].inputs.front();
    const auto fed =
        std::ranges::find(given, open, [&](const auto& entry) { return variant.ports[entry.first]; });
    if (fed == given.end()) {
      if (!missing && needed[variant.producers[open]]) missing = open;
      continue;
    }
    const Shape& shape = extents.shapes[ordinal] = data::shape_of(fed->second);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (graph.type(open).shape[axis] == kUnknownExtent) extents.by_axis.try_emplace(axis, shape[axis]);
    }
  }
  return missing;
}

/// All results of ops with effects on the way to `value`, so that none has to run again.
std::vector<Port> stage_for(const Variant& variant, Port first, ValueId value, const ValueIds& fed) {
  const std::vector<bool> needed = needed_nodes(variant.flow, {value}, fed);
  std::vector<Port> ports;
  for (Port port = first; port < variant.ports.size(); ++port) {
    const ValueId result = variant.ports[port];
    if (needed[variant.producers[result]] && variant.flow.graph.type(result).kind != Type::Kind::resource &&
        std::ranges::count(fed, result) == 0)
      ports.push_back(port);
  }
  return ports;
}

[[noreturn]] void refuse_feed(const Variant& variant, Port port, const data::Value& value) {
  const ValueId fed = variant.ports[port];
  const Node& node = variant.flow.graph.nodes()[variant.producers[fed]];
  fail("{} is {}, but is fed {}. Convert or reshape that.",
       node.op == kPlaceholderOp ? fmt::format("the placeholder \"{}\"", node.attributes.text("name"))
                                 : "the result of " + node.op,
       to_string(variant.flow.graph.type(fed)), to_string(type_in_graph(value)));
}

}  // namespace

Client::Client(std::shared_ptr<Blueprint> blueprint, Connect connect, WaitLimit wait, Log log)
    : blueprint_(std::move(blueprint)),
      connect_(std::move(connect)),
      wait_(std::move(wait)),
      log_(log_or_default(std::move(log))),
      master_(connect_(wait_)) {}

std::shared_ptr<Runner> Client::master(const WaitLimit& limit) {
  const Turnstile::Turn turn(turnstile_, limit, kOtherRun);
  if (master_->is_lost()) {
    master_ = connect_(limit);
    graphs_.clear();
  }
  return master_;
}

Client::Given Client::take_feeds(const flow::Feeds& feeds, Extents& extents) const {
  const Variant& first = blueprint_->first();
  Given given;
  for (const flow::Feed& feed : feeds) {
    const Port port = blueprint_->port_of(feed.handle);
    Type type = first.flow.graph.type(first.ports[port]);
    data::Value value = feed.value;
    if (auto* array = std::get_if<Array>(&value)) {
      // It throws for a tracer, as a handle is.
      contents(*array);
      if (array->weakly_typed() && (is_floating(type.dtype) || !is_floating(array->dtype())))
        *array = astype(*array, type.dtype);
    }
    // A value that is computed from unknown extents shows them as well as a placeholder does.
    const Shape& shape = data::shape_of(value);
    for (std::size_t axis = 0; axis < std::min(shape.size(), type.shape.size()) && !first.shaping.empty();
         ++axis) {
      if (type.shape[axis] != blueprint_->trial_extent() || shape[axis] == type.shape[axis]) continue;
      extents.by_axis.try_emplace(axis, type.shape[axis] = shape[axis]);
    }
    if (first.shaping.empty() || has_unknown_extent(type) ? !conforms(value, type)
                                                          : type_in_graph(value).dtype != type.dtype)
      refuse_feed(first, port, value);
    if (!given.emplace(port, std::move(value)).second) fail("a value is fed twice. Leave one out.");
  }
  return given;
}

Values Client::run(const std::vector<Port>& fetches, const flow::Feeds& feeds,
                   const std::optional<WaitLimit>& limit) {
  const PauseTracing paused;
  const auto start = std::chrono::steady_clock::now();
  WaitLimit rest = limit.value_or(wait_);
  const auto whole = rest.timeout;
  Extents extents;
  Given given = take_feeds(feeds, extents);
  while (!blueprint_->first().shaping.empty()) {
    // Which ops are needed does not depend on the extents, and the first variant is the one that cannot fail.
    const Variant& first = blueprint_->first();
    const ValueIds fed = values_at(first, keys_of(given));
    const std::optional<ValueId> missing =
        learn_extents(first, needed_nodes(first.flow, values_at(first, fetches), fed), given, extents);
    if (!missing) break;
    const std::vector<Port> stage = stage_for(first, blueprint_->initializer() + 1, *missing, fed);
    Values results = execute(blueprint_->variant(extents), stage, given, rest);
    for (std::size_t i = 0; i < stage.size(); ++i) given[stage[i]] = std::move(results[i]);
    // What this stage had to assume must not stand against what it has shown.
    extents.by_axis.clear();
    rest.timeout = whole - (std::chrono::steady_clock::now() - start);
  }
  return execute(blueprint_->variant(extents), fetches, given, rest);
}

Values Client::execute(const Variant& variant, const std::vector<Port>& fetches, const Given& given,
                       const WaitLimit& limit) {
  RunRequest request{.fetches = values_at(variant, fetches), .wait = limit, .log = log_};
  for (const auto& [port, value] : given) {
    if (!conforms(value, variant.flow.graph.type(variant.ports[port]))) refuse_feed(variant, port, value);
    request.fed.push_back(variant.ports[port]);
    request.feeds.push_back(value);
  }
  std::shared_ptr<Runner> runner = master(limit);
  {
    const Turnstile::Turn turn(turnstile_, limit, kOtherRun);
    runner = master_;
    if (!graphs_.contains(&variant)) graphs_.emplace(&variant, runner->add(variant.flow, limit));
    request.graph = graphs_.at(&variant);
  }
  return runner->run(std::move(request));
}

}  // namespace shoal::detail
