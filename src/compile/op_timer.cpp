#include "compile/op_timer.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <limits>

#include "compile/compile.h"
#include "graph/flow.h"
#include "ops/op.h"
#include "shoal/error.h"

namespace shoal::detail {
namespace {

constexpr double kBytesPerSecond = 5e9;

/// The master may have far less memory than the task that the op is for.
constexpr double kMostBytes = 256 << 20;
/// An op that takes longer gains nothing from warm caches.
constexpr double kLongSeconds = 0.1;

/// A loop that ends on the run's values need not end on zeros.
bool may_not_end(const Node& node) {
  return node.op == "while_loop" ||
         std::ranges::any_of(nested_graphs(node.attributes), [](const GraphPtr& graph) {
           return std::ranges::any_of(graph->nodes(), may_not_end);
         });
}

double measure(const Graph& alone, const WaitLimit& limit) {
  DeviceImpl& device = host_device();
  const Program program = compile(alone, device.backend());
  std::vector<Buffer> buffers;
  const auto zeroed = [&](const Types& types) {
    std::vector<std::byte*> pointers;
    for (const Type& type : types) {
      pointers.push_back(buffers.emplace_back(device.allocate(type.bytes())).get());
      std::memset(pointers.back(), 0, type.bytes());
    }
    return pointers;
  };
  const std::vector<std::byte*> inputs = zeroed(program.inputs);
  const std::vector<std::byte*> outputs = zeroed(program.outputs);
  const Buffer arena = device.allocate(program.arena_bytes);
  double best = std::numeric_limits<double>::infinity();
  // The first run warms the caches.
  for (int run = 0; run < 2; ++run) {
    const auto start = std::chrono::steady_clock::now();
    program.run({inputs.data(), inputs.size()}, outputs, arena.get(),
                {.team = Team(), .wait = limit, .device = &device});
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    if (best > kLongSeconds) break;
  }
  return best;
}

}  // namespace

double OpTimer::seconds(const Graph& graph, const Node& node) {
  double estimate = 0;
  for (const ValueId output : node.outputs)
    estimate += static_cast<double>(known_bytes(graph.type(output))) / kBytesPerSecond;
  if (is_host_op(node) || has_effects(node) || may_not_end(node)) return estimate;
  if (find_op(node.op).view) return 0;
  double bytes = estimate * kBytesPerSecond;
  for (const ValueId input : node.inputs) bytes += static_cast<double>(known_bytes(graph.type(input)));
  if (bytes > kMostBytes) return bytes / kBytesPerSecond;
  Graph alone;
  for (const ValueId input : node.inputs) alone.add_input(graph.type(input));
  alone.set_outputs(alone.add_node({node.op, node.attributes, alone.inputs()}, graph.types(node.outputs)));
  const auto [entry, is_new] = known_.try_emplace(to_string(alone), estimate);
  try {
    if (is_new) entry->second = measure(alone, limit_);
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    // It refuses zeros, or it fails in the run too, which then says why.
    return estimate;
  }
  return entry->second;
}

}  // namespace shoal::detail
