// Sessions on servers that are processes of their own, unless a test needs options that the command lacks.

#include <csignal>
#include <future>
#include <thread>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "distributed/fixture.h"
#include "flow/random_graph.h"

namespace shoal::test {
namespace {

using namespace flow;
using namespace std::chrono_literals;

class Cluster : public Job {
 protected:
  void start_cluster(const std::map<std::string, int>& tasks, const std::string& flags = "") {
    for (const auto& [job, count] : tasks) {
      while (std::ssize(spec.jobs[job]) < count)
        spec.jobs[job].push_back("127.0.0.1:" + std::to_string(free_port()));
    }
    write_file(folder / "cluster.json", nlohmann::json{{"cluster", spec.jobs}}.dump());
    for (const auto& [job, count] : tasks) {
      for (int task = 0; task < count; ++task) start_task(job, task, flags);
    }
  }

  void start_task(const std::string& job, int task, const std::string& flags = "") {
    auto& server = servers[job + std::to_string(task)];
    server = start("shoal server --cluster cluster.json --devices 2 --task " + std::to_string(task) + flags,
                   {"--job=" + job});
    await_log(*server, "serves at");
  }

  [[nodiscard]] SessionOptions on(const std::string& job, int task = 0) const {
    return {.target = "grpc://" + spec.jobs.at(job)[task]};
  }

  ClusterSpec spec;
  std::map<std::string, std::unique_ptr<Process>> servers;
};

template <class Make>
auto pinned(const std::string& device, const Make& make) {
  const DeviceScope scope(device);
  return make();
}

/// As programs/client.cpp has it.
FIFOQueue shared_queue() {
  return pinned("/job:ps/task:0",
                [] { return FIFOQueue({.capacity = 8, .components = {{DType::f32}}, .shared_name = "q"}); });
}

TEST_F(Cluster, RunsAGraphAcrossTasksAndStopsCleanly) {
  start_cluster({{"ps", 2}, {"worker", 3}});
  const Graph graph([] {
    const Variable a = pinned("/job:ps", [] { return Variable(1.0); });
    const Array b = pinned("/job:worker", [&] { return a + 2; });
    return pinned("/job:worker/task:1", [&] { return a + b; });
  });
  for (const SessionOptions& master : {on("worker", 2), on("ps", 1)}) {
    const Session session(graph, master);
    session.initialize();
    EXPECT_EQ(session.run(*graph).item<float>(), 4);
    EXPECT_EQ(session.list_devices().size(), 10);
  }
  check_random_graphs(
      on("worker"),
      {"", "/job:ps/task:0", "/job:ps/task:1/cpu:1", "/job:worker/task:1", "/job:worker/task:2/cpu:1"}, 20);
  for (const auto& [name, server] : servers) {
    server->send(SIGTERM);
    EXPECT_EQ(server->finish().status, 0) << name;
  }
}

TEST_F(Cluster, SharedStateOutlastsClientsUntilItsContainerIsReset) {
  start_cluster({{"ps", 2}, {"worker", 3}});
  const auto increment = [&](const std::string& container, int server) {
    return complete("client increment " + on("worker", server).target + " " + container).out;
  };
  EXPECT_EQ(increment("first", 0), "1\n");
  EXPECT_EQ(increment("first", 1), "2\n");
  EXPECT_EQ(increment("second", 2), "1\n");
  Session(Graph([] { return Arrays(); }), on("ps", 1)).reset({"first"});
  EXPECT_EQ(increment("first", 2), "1\n");
  EXPECT_EQ(increment("second", 0), "2\n");

  const Graph unpinned([] { return Variable(0, {"y"}).assign_add(1); });
  int count = 0;
  for (const SessionOptions& master : {on("worker", 1), on("ps", 1), on("ps", 0)}) {
    const Session session(unpinned, master);
    session.initialize();
    EXPECT_EQ(session.run(*unpinned).item<int>(), ++count);
  }
}

TEST_F(Cluster, OneProcessFillsAQueueWhileAnotherTrains) {
  start_cluster({{"ps", 2}, {"worker", 3}});
  const auto producer = start("client fill " + on("worker", 1).target + " 100");
  const Graph graph([] {
    const Array batch = shared_queue().dequeue_up_to(6)[0];
    const DeviceScope setter(replica_device_setter({.ps_tasks = 2}));
    const Variable level(0.0F, {"level"});
    const Variable seen(0, {.trainable = false});
    const Array gradient = grad([&](const Array& guess) { return mean(square(guess - batch)); })(level.value);
    return Arrays{group({apply_gradients(optim::sgd(0.25), {level}, {gradient}),
                         seen.assign_add(sum(ones_like(batch) > 0))}),
                  level, seen};
  });
  const Session session(graph, on("worker"));
  session.initialize();
  EXPECT_THROW(for (;;) session.run(graph->at(0)), OutOfRange);
  EXPECT_NEAR(session.run(graph->at(1)).item<float>(), 3, 1e-3);
  EXPECT_EQ(session.run(graph->at(2)).item<int>(), 100);
  EXPECT_EQ(producer->finish().status, 0);
}

TEST_F(Cluster, AFedDequeueTakesNothingAndAnEmptyQueueTimesOut) {
  start_cluster({{"ps", 2}, {"worker", 3}});
  const Graph graph([] {
    const FIFOQueue queue = shared_queue();
    const Array taken = queue.dequeue()[0];
    return Arrays{queue.enqueue_many({array({1.0F, 2.0F, 3.0F})}), taken, taken + 1};
  });
  SessionOptions options = on("worker");
  const Session session(graph, options);
  session.run(graph->at(0));
  const auto next = [&](const Feeds& feeds = {}) { return session.run(graph->at(2), feeds).item<float>(); };
  EXPECT_EQ(next(), 2);
  EXPECT_EQ(next({{graph->at(1), 5}}), 6);
  EXPECT_EQ(next(), 3);
  EXPECT_EQ(next(), 4);
  // The dequeue that timed out must be gone before the next elements come, which is a race if it is not.
  for (int round = 0; round < 30; ++round) {
    EXPECT_THROW(session.run(graph->at(2), {}, WaitLimit{20ms}), DeadlineExceeded);
    session.run(graph->at(0));
    for (const float expected : {2.0F, 3.0F, 4.0F}) ASSERT_EQ(next(), expected) << round;
  }
}

TEST_F(Cluster, FiveReadersGiveEachRowOnce) {
  std::vector<std::string> files;
  for (int file = 0; file < 7; ++file) {
    std::string text = "id,half\n";
    for (int id = 20 * file; id < 20 * file + 20; ++id)
      text += std::to_string(id) + "," + std::to_string(id / 2.0) + "\n";
    write_file(folder / files.emplace_back("rows/" + std::to_string(file) + ".csv"), text);
  }
  start_cluster({{"ps", 2}, {"worker", 3}});
  const Graph graph([&] {
    const FIFOQueue names =
        pinned("/job:worker/task:2", [] { return FIFOQueue({.components = {{data::kBytes}}}); });
    const RandomShuffleQueue rows =
        pinned("/job:ps", [] { return RandomShuffleQueue({.components = {{DType::i32}, {DType::f32}}}, 4); });
    Arrays reads;
    for (int reader = 0; reader < 5; ++reader)
      reads.push_back(
          rows.enqueue(decode_csv(Reader(data::CsvRecords()).read(names), {DType::i32, DType::f32})));
    return std::tuple{Arrays{names.enqueue_many({constant(data::Bytes(files))}), names.close(), rows.close()},
                      reads, rows.dequeue_up_to(9)};
  });
  const auto& [chores, reads, batch] = *graph;
  const Session session(graph, on("worker"));
  session.run(chores[0]);
  session.run(chores[1]);
  auto reading = std::async(std::launch::async, [&] {
    {
      std::vector<std::jthread> threads;
      for (const Array& read : reads)
        threads.emplace_back([&] { EXPECT_THROW(for (;;) session.run(read), OutOfRange); });
    }
    session.run(chores[2]);
  });
  std::vector<int> ids;
  const auto take_batch = [&] {
    const Arrays columns = session.run(batch);
    EXPECT_TRUE(all_close(columns[1] * 2, columns[0]));
    std::ranges::copy(columns[0].to_vector<int>(), std::back_inserter(ids));
  };
  EXPECT_THROW(for (;;) take_batch(), OutOfRange);
  reading.get();
  EXPECT_FALSE(std::ranges::is_sorted(ids));
  std::ranges::sort(ids);
  EXPECT_EQ(ids, arange(140).to_vector<int>());
}

TEST_F(Cluster, AVanishedClientTakesNoElement) {
  start_cluster({{"ps", 1}, {"worker", 1}});
  const Graph graph([] {
    const FIFOQueue queue = shared_queue();
    return Arrays{queue.enqueue({7.0}), queue.dequeue()[0], queue.size()};
  });
  const Session session(graph, on("ps"));
  for (const char* master : {"ps", "worker"}) {
    // It takes one element, and is then in the dequeue of a second.
    session.run(graph->at(0));
    const auto client = start("client drain " + on(master).target);
    await_log(*client, "waiting");
    // Its connection stays open, so the server hands it the element, and has to take that back.
    client->send(SIGSTOP);
    session.run(graph->at(0));
    client->send(SIGKILL);
    client->finish();
    EXPECT_EQ(session.run(graph->at(1), {}, WaitLimit{20s}).item<float>(), 7) << master;
    EXPECT_EQ(session.run(graph->at(2)).item<int>(), 0);
  }
}

TEST_F(Cluster, ALostTaskIsNamedAndItsVariablesCanBeRestored) {
  start_cluster({{"ps", 2}, {"worker", 1}}, " --timeout 1");
  const Graph graph([] {
    const DeviceScope setter(replica_device_setter({.ps_tasks = 2}));
    const Variable first(1, {"first"});
    const Variable second(1, {"second"});
    return std::tuple{first.assign_add(1), second.assign_add(1), Saver()};
  });
  const auto& [first, second, saver] = *graph;
  const Session session(graph, on("worker"));
  session.initialize();
  session.run(second);
  saver.save(session, "saved/state");
  servers["ps1"]->send(SIGKILL);
  servers["ps1"]->finish();
  EXPECT_TRUE(throws<TaskLost>([&] { session.run(second); }, {"/job:ps/task:1", spec.jobs["ps"][1]}));
  EXPECT_EQ(session.run(first).item<int>(), 2);
  start_task("ps", 1);
  EXPECT_TRUE(throws([&] { session.run(second); }, {"\"second\"", "has no value"}));
  saver.restore(session, "saved/state");
  EXPECT_EQ(session.run(second).item<int>(), 3);

  servers["ps0"]->send(SIGSTOP);
  EXPECT_TRUE(throws<TaskLost>([&] { session.run(first); }, {"/job:ps/task:0"}));
  servers["worker0"]->send(SIGKILL);
  EXPECT_TRUE(throws<TaskLost>([&] { session.run(second); }, {"the master"}));
}

TEST_F(Cluster, AServerKeepsToItsRootAndItsLimits) {
  write_file(folder / "secret", "text");
  write_file(folder / "root/open", "text");
  std::filesystem::create_symlink(folder / "secret", folder / "root/link");
  start_cluster({{"ps", 1}}, " --root root --max-memory 1MiB --max-ops 100");
  const Graph graph([] {
    const FIFOQueue names({.components = {{data::kBytes}}});
    const Array name = placeholder(data::kBytes);
    const Saver saver({Variable(1)});
    const ControlDependencies after({names.enqueue({name})});
    return std::tuple{name, Reader(data::WholeFiles()).read(names)[1], saver};
  });
  const auto& [name, content, saver] = *graph;
  const Session session(graph, on("ps"));
  session.initialize();
  for (const std::string& path : {std::string("../secret"), std::string("link"),
                                  std::string("absent/../link"), (folder / "secret").string()}) {
    EXPECT_TRUE(throws([&] { static_cast<void>(session.fetch({content}, {{name, data::Bytes(path)}})); },
                       {"outside this server's root"}));
    EXPECT_TRUE(throws([&] { saver.save(session, path); }, {"outside"}));
  }
  EXPECT_EQ(session.fetch({content}, {{name, data::Bytes("open")}}).bytes(0).item(), "text");

  const auto refuses = [&](const std::function<Array()>& build, const std::string& remedy) {
    const Graph large(build);
    return throws([&] { Session(large, on("ps")).run(*large); }, {remedy});
  };
  EXPECT_TRUE(refuses([] { return sum(exp(ones({1000, 1000}))); }, "--max-memory"));
  EXPECT_TRUE(refuses([] { return array(std::vector<float>(1 << 20)); }, "--max-memory"));
  EXPECT_TRUE(
      refuses([] { return stack(tree_map([](const Array& x) { return -x; }, split(arange(200), 200))); },
              "--max-ops"));
  EXPECT_TRUE(refuses([] { return pmap([](const Array& x) { return -x; })(ones({2})); }, "device scopes"));
}

TEST_F(Cluster, TheMemoryLimitIsForEachTasksPartAndForPaddedBatches) {
  start_cluster({{"ps", 4}}, " --max-memory 1MiB");
  const Graph spread([] {
    Arrays sums;
    for (int task = 0; task < 4; ++task) {
      const DeviceScope beside("/job:ps/task:" + std::to_string(task));
      sums.push_back(sum(Variable(ones({70'000})).value));
    }
    return sum(stack(sums));
  });
  const Session session(spread, on("ps"));
  session.initialize();
  EXPECT_EQ(session.run(*spread).item<float>(), 280'000);

  const Graph padded([] {
    const PaddingFIFOQueue queue({.components = {{DType::f32, {kUnknown, kUnknown}}}});
    return Arrays{group({queue.enqueue({ones({1000, 1})}), queue.enqueue({ones({1, 1000})})}),
                  queue.dequeue_many(2)[0], queue.dequeue()[0]};
  });
  const Session other(padded, on("ps"));
  other.run(padded->at(0));
  EXPECT_TRUE(throws([&] { other.run(padded->at(1)); }, {"padded batch", "--max-memory"}));
  EXPECT_EQ(other.run(padded->at(2)).size(), 1000);
}

TEST_F(Cluster, TimingAnEndlessOpStopsWithItsRun) {
  start_cluster({{"ps", 1}});
  const auto repeat = [](const std::function<Array(const Array&)>& body, const Array& x) {
    const auto step = [&](const Array& carry, const Arrays& none) { return std::pair{body(carry), none}; };
    return scan(step, x, Arrays(), {.length = 100'000}).first;
  };
  const Graph graph([&] {
    const auto inner = [&](const Array& x) { return repeat([](const Array& y) { return cos(y); }, x); };
    return repeat(inner, constant(ones({})));
  });
  SessionOptions options = on("ps");
  options.placement.automatic = true;
  EXPECT_THROW(Session(graph, options).run(*graph, {}, WaitLimit{200ms}), Error);
  servers["ps0"]->send(SIGTERM);
  EXPECT_EQ(servers["ps0"]->finish().status, 0);
}

TEST_F(Cluster, NeedsItsTokenAndTakesTls) {
  complete(
      "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a -addext "
      "subjectAltName=IP:127.0.0.1");
  const distributed::Security security{"secret", folder / "cert.pem", folder / "key.pem"};
  const std::vector<Server> tasks = Server::local_cluster({{"ps", 1}, {"worker", 1}}, {.security = security});
  const Graph graph([] { return pinned("/job:ps", [] { return -constant(ones({})); }) * 2; });
  const std::string target = tasks[1].target();
  EXPECT_EQ(Session(graph, {.target = target, .security = security}).run(*graph).item<float>(), -2);
  EXPECT_TRUE(throws([&] { Session(graph, {.target = target, .security = {"wrong", security.certificate}}); },
                     {"refuses this token"}));
  EXPECT_TRUE(throws<TaskLost>(
      [&] { Session(graph, {.target = target, .security = {"secret"}, .timeout = 1s}); }, {"TLS"}));
}

TEST_F(Cluster, BadUsageIsRefused) {
  const auto refusal = [&](const std::string& json, const std::string& flags = "--job ps --task 0") {
    write_file(folder / "cluster.json", json);
    return complete("shoal server --cluster cluster.json " + flags, 2).err;
  };
  EXPECT_THAT(refusal("{"), HasSubstr("Write it as"));
  EXPECT_THAT(refusal(R"({"ps": ["127.0.0.1:1", "127.0.0.1:1"]})"), HasSubstr("its own port"));
  EXPECT_THAT(refusal(R"({"ps": ["127.0.0.1:1"]})", "--job ps --task 1"), HasSubstr("1 in \"ps\""));
  EXPECT_THAT(refusal(R"({"ps": ["127.0.0.1:1"]})", "--job ps --task 0 --max-memory lots"),
              HasSubstr("512MiB"));
  EXPECT_THAT(refusal(R"({"ps": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]})"), HasSubstr("twice"));
  EXPECT_THAT(refusal(R"({"ps": ["127.0.0.1:1", "127.0.0.1"]})"), HasSubstr("HOST:PORT"));
  EXPECT_THAT(refusal(R"({"ps": {"0.5": "127.0.0.1:1"}})"), HasSubstr("task 0.5"));
  // It is refused before any socket is opened.
  EXPECT_THAT(refusal(R"({"ps": ["192.0.2.1:2222"]})"), HasSubstr("needs a token"));
}

TEST_F(Cluster, ArraysOfAnySizeCrossTheWire) {
  const Server server = Server::local({.max_memory = std::int64_t{8} << 30});
  const Graph graph([] {
    const Array x = placeholder(DType::i32, {kUnknown});
    return std::pair{x, identity(x)};
  });
  const Session session(graph, {.target = server.target()});
  for (const std::int64_t bytes : {std::int64_t{4}, std::int64_t{5'000'000}, std::int64_t{3'000'000'000}}) {
    if (::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE) < 5 * bytes)
      GTEST_SKIP() << "too little memory for " << bytes;
    const Array sent = arange(bytes / 4);
    EXPECT_TRUE(all(session.run(graph->second, {{graph->first, sent}}) == sent).item<bool>()) << bytes;
  }
}

}  // namespace
}  // namespace shoal::test
