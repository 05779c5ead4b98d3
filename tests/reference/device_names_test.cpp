// Where TensorFlow's two parsers disagree, Shoal follows the one in C++.

#include "reference/recording.h"
#include "shoal/graph.h"
#include "shoal/jit.h"
#include "shoal/manipulation.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

/// Calls `body` inside the scopes from `first` on. A null one hides those outside it.
void within(const Json& scopes, const std::function<void()>& body, std::size_t first = 0) {
  if (first == scopes.size()) return body();
  const auto scope = scopes[first].is_null()
                         ? std::make_unique<DeviceScope>(PlacementFunction())
                         : std::make_unique<DeviceScope>(scopes[first].get<std::string>());
  within(scopes, body, first + 1);
}

/// What an op that is made now asks for.
std::string device_of_op() {
  const std::string text = graph_text([](const Array& x) { return -x; }, ones({}));
  const std::size_t start = text.find('/');
  return start == std::string::npos ? "" : text.substr(start, text.find_first_of(" \n", start) - start);
}

void for_each_case(const std::string& kind, const std::function<void(const Json&)>& check) {
  int count = 0;
  for (const Json& recorded : recorded_cases("device_names")) {
    if (recorded["kind"] != kind) continue;
    SCOPED_TRACE(recorded.dump());
    check(recorded);
    ++count;
  }
  EXPECT_GE(count, 10);
}

TEST(DeviceNames, AreParsedAsRecorded) {
  for_each_case("parse", [](const Json& recorded) {
    const std::string text = recorded["name"];
    if (!recorded["runtime_accepts"]) {
      EXPECT_TRUE(throws([&] { DeviceName::parse(text); }, {text, "not a device name"}));
      return;
    }
    const DeviceName name = DeviceName::parse(text);
    EXPECT_EQ(DeviceName::parse(name.text()), name);
    EXPECT_EQ(name.text(), recorded["python"].value("canonical", name.text()));
  });
}

TEST(DeviceNames, ScopesMergeAsRecorded) {
  for_each_case("merge", [](const Json& recorded) {
    within(recorded["scopes"], [&] { EXPECT_EQ(device_of_op(), recorded["device"].get<std::string>()); });
  });
}

TEST(DeviceNames, TheReplicaSetterPlacesAsRecorded) {
  for_each_case("setter", [](const Json& recorded) {
    const Json& given = recorded["setter"];
    const auto make_nodes = [&] {
      const DeviceScope setter(replica_device_setter({given["ps_tasks"], given.value("ps_device", "/job:ps"),
                                                      given.value("worker_device", "/job:worker"),
                                                      given.value("merge_devices", true)}));
      for (const Json& node : recorded["nodes"]) {
        within(node["scopes"], [&] {
          EXPECT_EQ(node["node"] == "op" ? device_of_op() : flow::Variable(0.0).device().text(),
                    node["device"].get<std::string>());
        });
      }
    };
    const flow::Graph graph([&] {
      within(recorded["outer"], make_nodes);
      return Arrays();
    });
  });
}

}  // namespace
}  // namespace shoal::test
