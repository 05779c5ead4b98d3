// Graphs with state, in one process.

#include "shoal/session.h"

#include <atomic>
#include <future>
#include <thread>

#include <gmock/gmock.h>

#include "shoal/shoal.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {
namespace {

using namespace flow;
using namespace std::chrono_literals;
using ::testing::ElementsAre;

int number(const Array& x) { return x.item<int>(); }

TEST(Session, RunsOnlyWhatIsNeededAndEachOpOnce) {
  const Graph graph([] {
    const Variable counter(0);
    const Array next = counter.assign_add(1);
    return NamedArrays{{"count", counter},
                       {"twice", next + next},
                       {"next", next},
                       {"unfed", placeholder(DType::f32, {}, "rate") * 2}};
  });
  const Session session(graph);
  EXPECT_TRUE(throws([&] { session.run(graph->at("count")); }, {"has no value", "initialize"}));
  session.initialize();
  const Arrays results = session.run(Arrays{graph->at("twice"), graph->at("next"), graph->at("count")});
  EXPECT_THAT(stack(results).to_vector<int>(), ElementsAre(2, 1, 0));
  EXPECT_EQ(number(session.run(graph->at("twice"), {{graph->at("next"), 10}})), 20);
  session.initialize();
  EXPECT_EQ(number(session.run(graph->at("count"))), 1);
  EXPECT_TRUE(throws([&] { session.run(graph->at("unfed")); }, {"\"rate\"", "Feed it"}));
  EXPECT_TRUE(
      throws([&] { session.run(graph->at("twice"), {{graph->at("next"), ones({2})}}); }, {"is fed f32[2]"}));
  EXPECT_TRUE(throws([&] { session.run(ones({})); }, {"not a handle"}));
}

TEST(Session, ControlDependenciesOrderOps) {
  const Graph graph([] {
    const Variable first(1);
    const Variable second(1);
    const ControlDependencies after({first.assign(5)});
    return Arrays{second.assign(first.read() * 2), first};
  });
  const Session session(graph);
  session.initialize();
  EXPECT_EQ(number(session.run(graph->at(0))), 10);
  EXPECT_EQ(number(session.run(graph->at(1))), 5);
}

TEST(Session, UnknownExtentsComeFromFeedsAndFromQueues) {
  const Graph graph([] {
    const Array rows = placeholder(DType::f32, {kUnknown, 2});
    const FIFOQueue queue({.components = {{DType::f32, {2}}}});
    return Arrays{rows, mean(rows), queue.enqueue_many({rows}), queue.close(),
                  mean(queue.dequeue_up_to(3)[0], 0)};
  });
  const auto& [rows, average, fill, close, batch] =
      std::tie(graph->at(0), graph->at(1), graph->at(2), graph->at(3), graph->at(4));
  const Session session(graph);
  for (const int count : {1, 5, 8})
    EXPECT_EQ(session.run(average, {{rows, full({count, 2}, count)}}).item<float>(), count);
  session.run(fill, {{rows, reshape(arange(10, DType::f32), {5, 2})}});
  session.run(close);
  EXPECT_THAT(session.run(batch).to_vector<float>(), ElementsAre(2, 3));
  EXPECT_THAT(session.run(batch).to_vector<float>(), ElementsAre(7, 8));
  EXPECT_THROW(session.run(batch), OutOfRange);
}

TEST(Session, AValueIsNeededForItsShapeAlone) {
  const Graph graph([] {
    const Array x = placeholder(DType::f32, {kUnknown, 4}, "x");
    const Array y = placeholder(DType::f32, {kUnknown}, "y");
    const FIFOQueue queue({.components = {{DType::i32}}});
    const Array turned = transpose(x);
    return NamedArrays{{"y", y},
                       {"turned", turned},
                       {"sum", sum(turned)},
                       {"per x", sum(y) / x.shape(0)},
                       {"mean", mean(y)},
                       {"fill", queue.enqueue_many({arange(3)})},
                       {"count", sum(ones_like(queue.dequeue_up_to(3)[0]))}};
  });
  const Session session(graph);
  const Feeds y{{graph->at("y"), ones({5})}};
  EXPECT_EQ(session.run(graph->at("mean"), y).item<float>(), 1);
  EXPECT_TRUE(throws([&] { session.run(graph->at("per x"), y); }, {"\"x\"", "Feed it"}));
  EXPECT_EQ(session.run(graph->at("sum"), {{graph->at("turned"), ones({4, 5})}}).item<float>(), 20);
  session.run(graph->at("fill"));
  EXPECT_EQ(number(session.run(graph->at("count"))), 3);
}

TEST(Session, ARunInStagesMeansWhatOneWithoutDoes) {
  const Graph graph([] {
    const Variable fills(0);
    const FIFOQueue queue({.components = {{DType::i32}}});
    const Array total = sum(queue.dequeue_up_to(2)[0]);
    const Array fill = queue.enqueue_many({arange(2) + fills.assign_add(1)});
    return NamedArrays{{"fills", fills},
                       {"total", total},
                       {"fill", fill},
                       {"size", queue.size()},
                       {"scaled", total * placeholder(DType::i32, {}, "scale")}};
  });
  const Session session(graph, {.wait = {20s}});
  session.initialize();
  const Arrays results = session.run(Arrays{graph->at("fills"), graph->at("total"), graph->at("fill")});
  EXPECT_EQ(number(results[0]), 0);
  EXPECT_EQ(number(results[1]), 3);
  session.run(graph->at("fill"));
  EXPECT_TRUE(throws([&] { session.run(graph->at("scaled")); }, {"Feed it"}));
  EXPECT_EQ(number(session.run(graph->at("size"))), 2);
}

TEST(Session, CarriesByteStrings) {
  const Graph graph([] {
    const Array lines = placeholder(data::kBytes, {kUnknown});
    const Arrays columns = decode_csv({lines}, {0, "none"});
    return Arrays{lines, sum(columns[0]), columns[1], constant(data::Bytes(std::string("a\0b", 3)))};
  });
  const Session session(graph);
  const data::Element results =
      session.fetch({graph->begin() + 1, graph->end()},
                    {{graph->at(0), data::Bytes(std::vector<std::string>{"1,x", "2,"})}});
  EXPECT_EQ(number(results.array(0)), 3);
  EXPECT_THAT(results.bytes(1).to_vector(), ElementsAre("x", "none"));
  EXPECT_EQ(results.bytes(2).item(), std::string("a\0b", 3));
  EXPECT_TRUE(throws([&] { session.run(graph->at(3)); }, {"Use fetch"}));
}

TEST(Session, WaitsEndAtTheirLimitOrWhenTheContainerIsReset) {
  const Graph graph(
      [] { return FIFOQueue({.components = {{DType::i32}}, .shared_name = "q"}).dequeue()[0]; });
  const Session hasty(graph, {.wait = {20ms}});
  EXPECT_THROW(hasty.run(*graph), DeadlineExceeded);
  const Session session(graph);
  EXPECT_THROW(session.run(*graph, {}, WaitLimit{20ms}), DeadlineExceeded);
  WaitLimit limit;
  auto cancelled = std::async(std::launch::async, [&] { session.run(*graph, {}, limit); });
  limit.cancellation.cancel();
  EXPECT_THROW(cancelled.get(), Cancelled);
  auto waiting = std::async(std::launch::async, [&] { session.run(*graph); });
  while (waiting.wait_for(5ms) != std::future_status::ready) session.reset({""});
  EXPECT_TRUE(throws<Cancelled>([&] { waiting.get(); }, {"was reset"}));
}

TEST(Session, IndependentOpsRunAtOnce) {
  // The dequeue is made first, and ends only if the enqueue runs beside it.
  const Graph graph([] {
    const FIFOQueue queue({.components = {{DType::i32}}});
    return Arrays{queue.dequeue()[0], queue.enqueue({7})};
  });
  EXPECT_EQ(number(Session(graph, {.placement = {.inter_op_threads = 1}}).run(*graph)[0]), 7);
}

TEST(Session, TheInterOpPoolBoundsHowManyOpsADeviceRuns) {
  static std::atomic<int> arrived;
  static std::chrono::milliseconds patience;
  // It gives how many had begun by the time that a second one did, or that it gave up.
  static const CustomOp meet({.name = "meet",
                              .infer = [](const std::vector<ArraySpec>& inputs) { return inputs; },
                              .kernel =
                                  [](const HostInputs& /*inputs*/, const HostOutputs& outputs) {
                                    const auto end = std::chrono::steady_clock::now() + patience;
                                    for (++arrived; arrived < 2 && std::chrono::steady_clock::now() < end;)
                                      std::this_thread::yield();
                                    outputs[0].values<int>()[0] = arrived;
                                  }});
  const Graph graph([] { return Arrays{meet({constant(Array(1))})[0], meet({constant(Array(2))})[0]}; });
  for (const int threads : {1, 2}) {
    arrived = 0;
    patience = threads == 1 ? 50ms : 20s;
    const Session session(graph, {.placement = {.inter_op_threads = threads, .intra_op_threads = 1}});
    EXPECT_EQ(number(min(stack(session.run(*graph)))), threads);
  }
}

TEST(Session, ThreadsShareItAndLoseNoUpdate) {
  const Graph graph([] { return Variable(0).assign_add(1); });
  const Session session(graph);
  session.initialize();
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&] {
        for (int run = 0; run < 50; ++run) session.run(*graph);
      });
    }
  }
  EXPECT_EQ(number(session.run(*graph)), 201);
}

TEST(Session, IteratesOverADataset) {
  const Graph graph([] {
    const Iterator pass("numbers", {{DType::i64, {kUnknown}}});
    return std::pair{sum(pass.get_next()[0]), pass.restart()};
  });
  const Session session(graph, {.datasets = {{"numbers", data::Dataset::range(5).batch(3)}}});
  EXPECT_EQ(number(session.run(graph->first)), 3);
  EXPECT_EQ(number(session.run(graph->first)), 7);
  EXPECT_THROW(session.run(graph->first), OutOfRange);
  session.run(graph->second);
  EXPECT_EQ(number(session.run(graph->first)), 3);
  EXPECT_TRUE(throws([&] { Session(graph).run(graph->first); }, {"no dataset \"numbers\""}));
}

TEST(Variables, ScopesNameAndReuseThem) {
  const Graph graph([] {
    const VariableScope outer("model");
    const Variable weight(ones({2}), {"weight"});
    EXPECT_EQ(weight.name(), "model/weight");
    EXPECT_TRUE(throws([] { Variable(ones({2}), {"weight"}); }, {"already", "reuse"}));
    const VariableScope again("", /*reuse=*/true);
    EXPECT_TRUE(Variable(zeros({2}), {"weight"}).value.is(weight.value));
    EXPECT_TRUE(throws([] { Variable(ones({3}), {"weight"}); }, {"cannot be reused"}));
    return weight;
  });
  EXPECT_TRUE(throws([] { Variable(1); }, {"builds a flow::Graph"}));
}

TEST(Variables, AreTrainedAsTheOptimizerWouldAndSavedWithoutPreloadedData) {
  const optim::Optimizer adam = optim::adam(0.1);
  const auto loss = [](const Array& weight, const Array& targets) { return sum(square(weight - targets)); };
  const Graph graph([&] {
    const Array given = placeholder(DType::f32, {3});
    const Variable targets(given, {.name = "targets", .trainable = false, .saved = false});
    const Variable weight(zeros({3}), {"weight"});
    const Array step =
        apply_gradients(adam, trainable_variables(), {grad(loss)(weight.value, targets.value)});
    return std::tuple{given, weight, step, Saver()};
  });
  const auto& [given, weight, step, saver] = *graph;
  const Array targets = array({1.0F, -2.0F, 3.0F});
  const ScratchFolder folder;
  const std::string file = folder / "saved" / "state.safetensors";
  const Session first(graph);
  first.initialize({{given, targets}});
  first.run(step);
  saver.save(first, file);
  EXPECT_FALSE(load_weights(file).arrays.contains("targets"));

  const Session second(graph);
  saver.restore(second, file);
  second.initialize({{given, targets}});
  second.run(step);
  Array expected = zeros({3});
  optim::State state = adam.init(expected);
  for (int round = 0; round < 2; ++round) {
    const auto [update, next] = adam.update(grad(loss)(expected, targets), state, expected);
    expected = expected + update;
    state = next;
  }
  EXPECT_TRUE(all_close(second.run(weight), expected));
  save_weights(file, {{{"weight", ones({4})}}});
  EXPECT_TRUE(throws([&] { saver.restore(second, file); }, {"\"weight\"", "f32[4]"}));
}

}  // namespace
}  // namespace shoal::test
