// The four ways to replicate training over a cluster, each fitting the line y = 2x - 1.
//
// The variables are on the parameter servers in all four. In-graph, one client builds a graph with a tower on
// every worker. Between-graph, every worker has a client and a graph of its own, and shared names join them.
//
// The cluster and its clients are threads here. With `shoal server` for each task, and a process for each
// client, only the targets change.

#include <future>
#include <iomanip>
#include <iostream>
#include <string>

#include "shoal/session.h"
#include "shoal/shoal.h"

namespace {

using namespace shoal;
using namespace shoal::flow;

constexpr int kWorkers = 3;
constexpr int kSteps = 100;

std::string worker_name(int worker) { return "/job:worker/task:" + std::to_string(worker); }

struct Line {
  explicit Line(const std::string& container) {
    const ContainerScope own(container);
    const DeviceScope setter(replica_device_setter({.ps_tasks = 2}));
    variables = {Variable(0.0F, {"weight"}), Variable(0.0F, {"bias"})};
  }

  /// On that worker, for points that only it has.
  [[nodiscard]] Arrays gradients(int worker) const {
    const DeviceScope tower(worker_name(worker));
    const Array x = random::normal(random::key(worker), {64});
    const auto loss = [&](const Arrays& line) { return mean(square(line[0] * x + line[1] - (2 * x - 1))); };
    return grad(loss)(Arrays{variables[0].read(), variables[1].read()});
  }

  [[nodiscard]] Array step(const Arrays& gradients) const {
    return apply_gradients(optim::sgd(0.05), variables, gradients);
  }
  [[nodiscard]] Array value() const { return stack(values_of(variables)); }

  std::vector<Variable> variables;
};

/// Calls `work(worker)` for all at once.
void for_each_worker(const std::function<void(int)>& work) {
  std::vector<std::future<void>> clients;
  for (int worker = 0; worker < kWorkers; ++worker)
    clients.push_back(std::async(std::launch::async, work, worker));
  for (std::future<void>& client : clients) client.get();
}

/// One run computes on all workers, and applies the mean.
Array in_graph_synchronous(const std::vector<std::string>& targets) {
  const Graph graph([] {
    const Line line("in-graph sync");
    Arrays mean{0, 0};
    for (int worker = 0; worker < kWorkers; ++worker)
      mean = tree_map([](const Array& sum, const Array& term) { return sum + term / kWorkers; }, mean,
                      line.gradients(worker));
    return std::pair{line.step(mean), line.value()};
  });
  const Session session(graph, {.target = targets[0]});
  session.initialize();
  for (int step = 0; step < kSteps; ++step) session.run(graph->first);
  return session.run(graph->second);
}

/// Each tower has its own update, which a thread of the client repeats.
Array in_graph_asynchronous(const std::vector<std::string>& targets) {
  const Graph graph([] {
    const Line line("in-graph async");
    Arrays steps;
    for (int worker = 0; worker < kWorkers; ++worker) steps.push_back(line.step(line.gradients(worker)));
    return std::pair{steps, line.value()};
  });
  const Session session(graph, {.target = targets[0]});
  session.initialize();
  for_each_worker([&](int worker) {
    for (int step = 0; step < kSteps; ++step) session.run(graph->first[worker]);
  });
  return session.run(graph->second);
}

Array read_line(const std::string& container, const std::string& target) {
  const Graph graph([&] { return Line(container).value(); });
  return Session(graph, {.target = target}).run(*graph);
}

/// The clients know nothing of each other.
Array between_graph_asynchronous(const std::vector<std::string>& targets) {
  for_each_worker([&](int worker) {
    const Graph graph([&] {
      const Line line("between-graph async");
      return line.step(line.gradients(worker));
    });
    const Session session(graph, {.target = targets[worker]});
    session.initialize();
    for (int step = 0; step < kSteps; ++step) session.run(*graph);
  });
  return read_line("between-graph async", targets[0]);
}

/// Workers queue their gradients and wait for a token. The chief applies the mean, and then deals the tokens.
Array between_graph_synchronous(const std::vector<std::string>& targets) {
  for_each_worker([&](int worker) {
    const Graph graph([&] {
      const Line line("between-graph sync");
      const DeviceScope server("/job:ps/task:0");
      const FIFOQueue gradients({.components = {{DType::f32}, {DType::f32}}, .shared_name = "gradients"});
      const auto tokens_of = [](int owner) {
        return FIFOQueue({.components = {{DType::i32}}, .shared_name = "tokens" + std::to_string(owner)});
      };
      const Array push = gradients.enqueue(line.gradients(worker));
      const Array wait = tokens_of(worker).dequeue()[0];
      const Arrays all = gradients.dequeue_many(kWorkers);
      const ControlDependencies once_applied({line.step({mean(all[0]), mean(all[1])})});
      Arrays releases;
      for (int owner = 0; owner < kWorkers; ++owner) releases.push_back(tokens_of(owner).enqueue({1}));
      return std::tuple{push, group(releases), wait};
    });
    const auto& [push, aggregate, wait] = *graph;
    const Session session(graph, {.target = targets[worker]});
    session.initialize();
    for (int step = 0; step < kSteps; ++step)
      session.run(worker == 0 ? Arrays{push, aggregate, wait} : Arrays{push, wait});
  });
  return read_line("between-graph sync", targets[0]);
}

void print(const char* way, const Array& line) {
  std::cout << std::fixed << std::setprecision(2) << way << ": weight " << line[0].item<float>() << ", bias "
            << line[1].item<float>() << '\n';
}

}  // namespace

int main() {
  const std::vector<Server> cluster = Server::local_cluster({{"ps", 2}, {"worker", kWorkers}});
  std::vector<std::string> targets;
  for (int worker = 0; worker < kWorkers; ++worker) targets.push_back(cluster[2 + worker].target());
  print("in-graph, synchronous", in_graph_synchronous(targets));
  print("in-graph, asynchronous", in_graph_asynchronous(targets));
  print("between-graph, asynchronous", between_graph_asynchronous(targets));
  print("between-graph, synchronous", between_graph_synchronous(targets));
}
