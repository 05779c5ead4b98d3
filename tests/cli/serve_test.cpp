#include <algorithm>
#include <atomic>
#include <csignal>
#include <deque>
#include <fstream>
#include <set>
#include <thread>

#include <nlohmann/json.hpp>

#include "cli/fixture.h"
#include "support/http.h"

namespace shoal::test {
namespace {

using Json = nlohmann::json;
using ::testing::HasSubstr;

constexpr const char* kPredict = "/v1/models/model:predict";

class Serving : public Command {
 protected:
  /// The port at the end of the first line that it prints.
  static int port_of(Process& process) {
    process.wait_until([&] { return process.output().ends_with('\n'); });
    return std::stoi(process.output().substr(process.output().rfind(':') + 1));
  }

  void serve(const std::string& arguments) {
    server = start("serve --port 0 " + arguments);
    port = port_of(*server);
  }

  void train(const std::string& out, int seed) {
    run("train mlp --hidden 8 --data images --steps 5 --out " + out + " --seed " + std::to_string(seed));
  }

  void await_log(const std::string& text) {
    server->wait_until([&] { return server->log().find(text) != std::string::npos; });
  }

  [[nodiscard]] pid_t process_of(const std::string& member) const {
    const std::string before = member + " is process ";
    return std::stoi(server->log().substr(server->log().rfind(before) + before.size()));
  }

  /// Until all its threads have stopped, a process may still answer.
  void freeze(pid_t process) {
    ::kill(process, SIGSTOP);
    server->wait_until([&] {
      const std::filesystem::directory_iterator threads("/proc/" + std::to_string(process) + "/task");
      return std::all_of(begin(threads), end(threads), [](const std::filesystem::path& thread) {
        std::string state;
        std::getline(std::ifstream(thread / "stat"), state);
        return state.find(") T ") != std::string::npos;
      });
    });
  }

  /// The first `count` test images.
  [[nodiscard]] std::string images(std::size_t count = 1) const {
    const std::string pixels = read_file(folder / "images/t10k-images-idx3-ubyte").substr(16);
    Json request;
    for (std::size_t i = 0; i < count; ++i) {
      const std::string image = pixels.substr(i * kSide * kSide, kSide * kSide);
      request["instances"].push_back(std::vector<std::uint8_t>(image.begin(), image.end()));
    }
    return request.dump();
  }

  [[nodiscard]] Json predict(const std::string& body) const {
    return Json::parse(HttpClient(port).post(kPredict, body).body);
  }

  /// Four clients, none of whose requests may fail, until they are dropped.
  [[nodiscard]] std::vector<std::jthread> load() {
    std::vector<std::jthread> clients;
    for (int i = 0; i < 4; ++i) {
      clients.emplace_back([this, body = images()](const std::stop_token& stop) {
        for (HttpClient client(port); !stop.stop_requested(); ++answered)
          ASSERT_EQ(client.post(kPredict, body).status, 200);
      });
    }
    await_answers();
    return clients;
  }

  void await_answers() {
    server->wait_until([&, goal = answered + 50] { return answered > goal || HasFailure(); });
  }

  /// Gives its port. 0 takes a free one.
  int start_worker(std::size_t task, int at) {
    Json cluster{{"worker", Json::array()}};
    workers.resize(std::max(workers.size(), task + 1));
    worker_ports.resize(workers.size());
    worker_ports[task] = at;
    for (const int other : worker_ports) cluster["worker"].push_back("127.0.0.1:" + std::to_string(other));
    write_file(folder / "cluster.json", cluster.dump());
    workers[task] =
        start("server --cluster cluster.json --job worker --devices 1 --task " + std::to_string(task));
    return worker_ports[task] = port_of(*workers[task]);
  }

  void start_cluster() {
    // A first start finds each a free port, and a second tells them of each other.
    const std::array ports{start_worker(0, 0), start_worker(1, 0)};
    for (const std::size_t task : {0, 1}) {
      workers[task].reset();
      start_worker(task, ports.at(task));
    }
  }

  std::vector<std::unique_ptr<Process>> workers;
  std::vector<int> worker_ports;
  std::unique_ptr<Process> server;
  int port = 0;
  std::atomic<int> answered = 0;
};

TEST_F(Serving, AnswersAsPredictDoesForImages) {
  train("a", 1);
  run("train cnn --width 4 --hidden 8 --data images --steps 5 --out b");
  for (const std::string models : {"a", "a b", "a b --combine vote --between-graph --member-timeout 60"}) {
    serve(models + " --devices 2");
    const auto lines = lines_of(run("predict " + models + " --data images/t10k-images-idx3-ubyte").out);
    const Json rows = predict(images(kTestImages)).at("predictions");
    ASSERT_EQ(rows.size(), kTestImages);
    for (std::size_t row = 0; row < rows.size(); ++row)
      EXPECT_NEAR(rows[row].at(std::stoi(lines[row + 1])), std::stod(lines[row + 1].substr(2)), 1e-5)
          << models;
  }
  EXPECT_THAT(predict(Json{{"instances", Json::array({std::vector(kSide * kSide, 0.5)})}}.dump()).dump(),
              HasSubstr("whole numbers from 0 to 255"));
}

TEST_F(Serving, TakesATablesRowsAndColumnsByName) {
  write_table("fish.csv", 100);
  write_file(folder / "new.csv", "length,water\n4.9,sea\n,pond\n");
  for (const std::string target : {"size", "mass"}) {
    run("train mlp --hidden 8 --data fish.csv --epochs 2 --out " + target + " --target " + target +
        " --ignore " + (target == "size" ? "mass" : "size"));
    serve(target + " --devices 1");
    const Json rows =
        predict(
            R"({"instances": [{"Length": 4.9, "water": "sea"}, {"water": "pond", "length": null, "x": []}]})")
            .at("predictions");
    EXPECT_EQ(predict(R"({"inputs": {"LENGTH": ["4.9", null], "water": ["sea", "pond"], "x": [1, 2]}})")
                  .at("outputs"),
              rows);
    const auto lines = lines_of(run("predict " + target + " --data new.csv").out);
    for (const std::size_t row : {0, 1}) {
      const double wanted = std::stod(lines[row + 1].substr(lines[row + 1].rfind(',') + 1));
      EXPECT_NEAR(rows[row].back(), wanted, 1e-5 * std::max(wanted, 1.0));
    }
    const Json labels =
        Json::parse(HttpClient(port).get("/v1/models/model/metadata").body)["metadata"]["labels"];
    EXPECT_EQ(labels, target == "size" ? Json({"<b>big</b>", "small"}) : Json::array());
  }
  // The training file has decimal points.
  EXPECT_EQ(predict(R"({"instances": [{"water": "sea", "length": "1,234"}]})").at("predictions"),
            predict(R"({"instances": [{"water": "sea", "length": 1234}]})").at("predictions"));
  for (const auto& [body, cause] :
       {std::pair{R"({"instances": [{"water": "sea"}]})", "no column"},
        {R"({"instances": [{"water": "sea", "length": "long"}]})", "not a number"},
        {R"({"instances": [{"water": "sea", "length": "12,34"}]})", "1234.5"},
        {R"({"instances": [[4.9, "sea"]]})", "reads a table"},
        {R"({"inputs": {"length": [1, 2], "water": ["sea"]}})", "equally long"}})
    EXPECT_THAT(predict(body).at("error").get<std::string>(), HasSubstr(cause));
}

TEST_F(Serving, GeneratesAsTheCommandDoes) {
  run("train gpt --layers 1 --width 16 --context 8 --data text.txt --steps 5 --out words");
  serve("words --devices 2");
  HttpClient client(port);
  const std::string route = "/v1/models/model:generate";
  const Json answer =
      Json::parse(client.post(route, R"({"prompt": "ü", "length": 30, "seed": 4, "top_k": 5})").body);
  EXPECT_EQ("ü" + answer.at("text").get<std::string>() + '\n',
            run("generate words --prompt ü --length 30 --seed 4 --top-k 5").out);
  EXPECT_EQ(answer.at("tokens"), 30);
  for (const char* body :
       {R"({"prompt": "Z"})", R"({"length": -1})", R"({"temperature": -1})", R"({"max_tokens": 3})"})
    EXPECT_EQ(client.post(route, body).status, 400) << body;
  EXPECT_THAT(client.post(kPredict, "{}").body, HasSubstr(":generate"));
}

TEST_F(Serving, TakesUpNewVersionsUnderLoadAndPassesOverBrokenOnes) {
  train("versions/1", 1);
  serve("versions --devices 2");
  const Json first = predict(images());
  const auto clients = load();
  write_file(folder / "versions/2/model.safetensors", "half a copy");
  await_log("version 1 stays");
  train("versions/7", 2);
  await_log("Serving version 7");
  EXPECT_NE(predict(images()), first);
  EXPECT_EQ(HttpClient(port).get("/v1/models/model/versions/7").status, 200);
  await_answers();
}

TEST_F(Serving, AnswersWithoutADeadOrFrozenMemberAndSaysSo) {
  train("a", 1);
  train("b", 2);
  serve("a --devices 1");
  const Json of_a = predict(images()).at("predictions");
  serve("a b --between-graph --member-timeout 0.3");
  {
    const auto clients = load();
    ::kill(process_of("b"), SIGKILL);
    await_log("b is back");
    await_answers();
  }
  EXPECT_THAT(server->log(), HasSubstr("b is lost"));
  EXPECT_GT(HttpClient(port).metric("partial_answers_total"), 0);

  freeze(process_of("b"));
  server->wait_until(
      [&] { return predict(images()) == Json{{"predictions", of_a}, {"missing_members", {"b"}}}; });
  ::kill(process_of("b"), SIGCONT);
  server->wait_until([&] { return !predict(images()).contains("missing_members"); });
  const pid_t member = process_of("a");
  server->send(SIGTERM);
  EXPECT_EQ(server->finish().status, 0);
  EXPECT_NE(::kill(member, 0), 0);
}

TEST_F(Serving, ShedsOverloadAndDrainsWhatItHasAccepted) {
  train("a", 1);
  serve("a --between-graph --max-queue 3 --max-batch 1");
  const pid_t member = process_of("a");
  freeze(member);
  // One can be with the frozen member, and three can wait.
  std::deque<HttpClient> clients;
  for (int i = 0; i < 10; ++i) clients.emplace_back(port).send("POST", kPredict, images());
  HttpClient observer(port);
  server->wait_until([&] {
    return ::testing::Value(observer.get("/metrics").body, ::testing::ContainsRegex("code=\"503\"} [67]"));
  });
  server->send(SIGTERM);
  await_log("Answering the requests under way");
  EXPECT_EQ(observer.receive().status, 0);
  EXPECT_ANY_THROW(HttpClient{port});
  ::kill(member, SIGCONT);
  std::multiset<int> statuses;
  for (HttpClient& client : clients) statuses.insert(client.receive().status);
  clients.clear();
  EXPECT_GE(statuses.count(200), 3);
  EXPECT_EQ(statuses.count(200) + statuses.count(503), 10);
  EXPECT_EQ(server->finish().status, 0);
}

TEST_F(Serving, IdleConnectionsMakeRoomForOthers) {
  train("a", 1);
  server = std::make_unique<Process>(folder.path(), Program{{"prlimit", "--nofile=128", SHOAL_COMMAND,
                                                             "serve", "a", "--port", "0", "--devices", "1"}});
  port = port_of(*server);
  std::deque<HttpClient> idle;
  for (int i = 0; i < 400; ++i) idle.emplace_back(port).write(i % 2 == 0 ? "" : "POST /v1/mod");
  EXPECT_EQ(HttpClient(port).post(kPredict, images()).status, 200);
}

TEST_F(Serving, HasAReplicaOnEachWorkerOfAClusterAndOutlivesOne) {
  train("a", 1);
  train("b", 2);
  start_cluster();
  const std::string table = run("eval a b --data images").out;
  for (const std::string flags : {"", " --between-graph --member-timeout 60"})
    EXPECT_EQ(run("eval a b --data images --cluster cluster.json" + flags).out, table);

  serve("a b --cluster cluster.json");
  EXPECT_EQ(HttpClient(port).metric("replicas"), 2);
  const auto clients = load();
  workers[0].reset();
  await_log("is lost");
  await_answers();
  start_worker(0, worker_ports[0]);
  await_log("is back");
  workers[1].reset();
  await_answers();
}

}  // namespace
}  // namespace shoal::test
