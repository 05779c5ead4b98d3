#include <set>

#include <gmock/gmock.h>

#include "flow/random_graph.h"

namespace shoal::test {
namespace {

using namespace flow;
using ::testing::Contains;
using ::testing::HasSubstr;

const std::vector<std::string> kPins{"", "/cpu:0", "/cpu:1", "/cpu:2", "/job:localhost/cpu:3"};

/// Options under which a session adds its placements to `lines`.
SessionOptions logging(std::vector<std::string>& lines, PlacementOptions placement = {}) {
  placement.log = true;
  return {.placement = placement,
          .devices = {devices()[0], devices()[1]},
          .log = [&lines](const std::string& line) { lines.push_back(line); }};
}

std::multiset<char> devices_of(const std::vector<std::string>& lines, const std::string& op) {
  std::multiset<char> found;
  for (const std::string& line : lines) {
    if (line.find(op) != std::string::npos) found.insert(line.back());
  }
  return found;
}

TEST(Placement, DoesNotChangeValues) {
  check_random_graphs({}, kPins, 12);
  check_random_graphs({.placement = {.automatic = true}}, {""}, 3);
  const Array x = random::normal(random::key(0), {4, 4});
  for (unsigned seed = 1; seed <= 6; ++seed) {
    const Arrays placed = jit([&](const Array& input) { return random_graph(seed, input, kPins); })(x);
    EXPECT_TRUE(same_bits(stack(placed), stack(random_graph(seed, x, {""})))) << seed;
  }
}

TEST(Placement, HonoursPinsKeepsEarlierChoicesAndLogs) {
  const Graph graph([] {
    const Array x = placeholder(DType::f32);
    const Array loose = exp(x);
    const DeviceScope scope(
        [](const OpInfo& op) { return DeviceName::parse(op.op == "sin" ? "/cpu:1" : ""); });
    return Arrays{x, loose, cos(sin(loose))};
  });
  std::vector<std::string> lines;
  const Session session(graph, logging(lines));
  for (const int fetch : {1, 2, 2}) session.run(graph->at(fetch), {{graph->at(0), 1.0}});
  EXPECT_EQ(lines.size(), 3);
  EXPECT_THAT(lines, Contains(HasSubstr("exp: /job:localhost/task:0/device:CPU:0")));
  EXPECT_THAT(lines, Contains(HasSubstr("sin: /job:localhost/task:0/device:CPU:1")));
}

TEST(Placement, AMissingDeviceIsAnErrorWithTheChoicesUnlessItIsSoft) {
  const Graph graph([] {
    const DeviceScope scope("/gpu:3");
    return exp(constant(zeros({})));
  });
  EXPECT_TRUE(
      throws([&] { Session(graph).run(*graph); }, {"/device:GPU:3", "no such device", "CPU:7", "soft"}));
  EXPECT_EQ(Session(graph, {.placement = {.soft = true}}).run(*graph).item<float>(), 1);
  const auto pinned = [](const Array& x) {
    const DeviceScope scope("/cpu:99");
    return -x;
  };
  EXPECT_TRUE(throws([&] { jit(pinned)(ones({})); }, {"CPU:99", "Choose from"}));
}

TEST(Placement, TheSetterCanBalanceBySize) {
  const Graph graph([] {
    const DeviceScope scope(replica_device_setter({.ps_tasks = 2, .balance_by_size = true}));
    std::vector<std::int64_t> tasks;
    for (const int size : {100, 10, 10, 90, 5}) tasks.push_back(*Variable(zeros({size})).device().task);
    EXPECT_THAT(tasks, ::testing::ElementsAre(0, 1, 1, 1, 0));
    return Arrays();
  });
}

Array chain(Array x, const Arrays& weights) {
  for (const Array& weight : weights) x = tanh(matmul(x, weight));
  return x;
}

TEST(AutomaticPlacement, PutsTwoBranchesOnTwoDevices) {
  const Graph graph([] {
    const Array x = constant(full({256, 256}, 0.01));
    return chain(x, {x, x}) + chain(-x, {x, x});
  });
  std::vector<std::string> lines;
  Session(graph, logging(lines, {.automatic = true})).run(*graph);
  EXPECT_EQ(std::set<char>({'0', '1'}), [&] {
    const auto all = devices_of(lines, "matmul");
    return std::set(all.begin(), all.end());
  }());
}

TEST(AutomaticPlacement, SpreadsAModelThatFitsNoDevice) {
  constexpr std::int64_t kLimit = 5 << 17;  // Two and a half of the four weights.
  const Arrays weights(4, random::normal(random::key(1), {256, 256}) / 16);
  const Array expected = chain(ones({2, 256}), weights);
  const Graph graph([&] {
    Arrays values;
    for (std::size_t layer = 0; layer < weights.size(); ++layer)
      values.push_back(Variable(random::normal(random::key(1), {256, 256}) / 16));
    return chain(ones({2, 256}), values);
  });
  std::vector<std::string> lines;
  EXPECT_TRUE(
      throws<OutOfMemory>([&] { Session(graph, logging(lines, {.device_memory = kLimit})).initialize(); },
                          {"its limit", "automatic"}));
  const Session session(graph, logging(lines, {.automatic = true, .device_memory = kLimit}));
  session.initialize();
  EXPECT_TRUE(same_bits(session.run(*graph), expected));
  EXPECT_EQ(devices_of(lines, "variable"), std::multiset<char>({'0', '0', '1', '1'}));

  const auto placed = [&](std::vector<Device> among) {
    return jit(chain,
               {.devices = std::move(among), .placement = {.automatic = true, .device_memory = kLimit}});
  };
  EXPECT_TRUE(same_bits(placed({devices()[0], devices()[1]})(ones({2, 256}), weights), expected));
  EXPECT_TRUE(throws<OutOfMemory>([&] { placed({devices()[0]})(ones({2, 256}), weights); }, {"Add devices"}));
}

}  // namespace
}  // namespace shoal::test
