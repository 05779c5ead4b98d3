#include "shoal/collectives.h"

#include <algorithm>
#include <functional>
#include <optional>

#include <gtest/gtest.h>

#include "reference/recording.h"
#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

/// Every program is treated as a function of x and w. `cotangent` is for a gradient inside the maps.
using Program = std::function<Arrays(const Array& x, const Array& w, const Array& cotangent)>;

AxisNames axis_names(const Json& axis) {
  return axis.is_array() ? AxisNames(axis.get<std::vector<std::string>>())
                         : AxisNames(axis.get<std::string>());
}

Array formula(const std::string& name, const Json& params, const Array& x, const Array& w) {
  if (name == "grid_index") return 10 * axis_index("i") + axis_index("j");
  if (name == "max_of_sums") return pmax(psum(x, "j"), "i");
  if (name == "local_loss") return sum(square(w * x));

  const AxisNames axes = axis_names(params.at("axis"));
  if (name == "psum") return psum(x, axes);
  if (name == "pmean") return pmean(x, axes);
  if (name == "pmax") return pmax(x, axes);
  if (name == "pmin") return pmin(x, axes);
  if (name == "axis_index") return axis_index(axes);
  if (name == "normalize") return x / psum(x, axes);
  if (name == "psum_loss") return psum(sum(square(w * x)), axes);
  if (name == "pmean_loss") return pmean(sum(square(w * x)), axes);
  if (name == "scaled_psum") return x * psum(w, axes);
  if (params.contains("c")) {
    const Array c =
        params["c"].is_number_integer() ? Array(params["c"].get<int>()) : params["c"].get<double>();
    return name == "psum_constant" ? psum(c, axes) : pmean(c, axes);
  }

  const std::string& axis = axes.values.front();
  if (name == "all_gather") return all_gather(x, axis, {params.at("dim"), params.at("tiled")});
  if (name == "psum_scatter") return psum_scatter(x, axis, {params.at("dim"), params.at("tiled")});
  if (name == "ppermute") return ppermute(x, axis, params.at("perm"));
  EXPECT_EQ(name, "all_to_all");
  return all_to_all(x, axis, {params.at("split_axis"), params.at("concat_axis"), params.at("tiled")});
}

Program mapped(Program program, const Json& recorded) {
  const bool broadcasts_w = recorded.contains("in_axes") && recorded["in_axes"][1].is_null();
  const std::vector<MappedAxis> in_axes{0, broadcasts_w ? kBroadcast : 0, 0};
  const std::vector<std::string> maps = recorded["maps"];
  for (auto map = maps.rbegin(); map != maps.rend(); ++map) {
    const std::string name = map->substr(map->find(':') + 1);
    program = map->starts_with("pmap") ? Program(pmap(program, {name, in_axes}))
                                       : Program(vmap(program, {name, in_axes}));
  }
  return program;
}

/// The gradients of x and of w.
Program gradient(const Program& program) {
  return [=](const Array& x, const Array& w, const Array& cotangent) {
    return tree_leaves(grad([&](const std::pair<Array, Array>& inputs) {
      const Array output = program(inputs.first, inputs.second, Array())[0];
      return sum(cotangent.defined() ? cotangent * output : output);
    })(std::pair{x, w}));
  };
}

Arrays run(const Json& recorded, bool compiled) {
  Program program = [&](const Array& x, const Array& w, const Array& /*cotangent*/) {
    return Arrays{formula(recorded["program"], recorded["params"], x, w)};
  };
  const std::string where = recorded.value("grad", "");
  if (where == "inside") program = gradient(program);
  program = mapped(program, recorded);
  if (where == "outside") program = gradient(program);
  if (compiled) program = jit(program);

  const auto given = [&](const Json& parent, const char* name) {
    return parent.contains(name) ? recorded_array(parent[name], recorded.value("dtype", "float32")) : Array();
  };
  return program(given(recorded["inputs"], "x"), given(recorded["inputs"], "w"),
                 given(recorded, "cotangent"));
}

/// The recorded case that differs from `recorded` only in its maps.
Json twin(const Json& cases, Json recorded, const std::vector<std::string>& maps) {
  const auto found = std::ranges::find_if(cases, [&](const Json& other) {
    return other["maps"] == Json(maps) && other["program"] == recorded["program"] &&
           other["params"] == recorded["params"] && other["inputs"] == recorded["inputs"] &&
           other.value("grad", "") == recorded.value("grad", "");
  });
  Json result = cases.at(static_cast<std::size_t>(found - cases.begin()));
  result["maps"] = recorded["maps"];
  return result;
}

/// `recorded`, changed where Shoal means to differ from JAX. docs/transforms.md lists the differences.
Json with_differences(const Json& cases, Json recorded) {
  if (recorded["maps"] == Json({"pmap:i", "pmap:j"})) return twin(cases, recorded, {"vmap:i", "vmap:j"});
  if (recorded["program"] == "ppermute" && recorded["maps"] == Json({"vmap:i"})) {
    return twin(cases, recorded, {"pmap:i"});
  }
  if (recorded["program"] != "pmax") return recorded;
  if (!recorded.contains("grad"))
    return recorded["inputs"]["x"][0] == "nan" ? twin(cases, recorded, {"vmap:i"}) : recorded;
  // The first instance holds the maximum of [2, 1, -1], and gets the sum of the cotangents [-1, 1, 2].
  recorded.erase("error");
  recorded["grads"]["x"] = {2, 0, 0};
  return recorded;
}

void replay(const Json& recorded, bool compiled) {
  if (recorded.contains("error")) {
    const std::string cause =
        recorded["error"] == "NameError" ? "\"k\"" : recorded["program"].get<std::string>();
    EXPECT_TRUE(throws([&] { run(recorded, compiled); }, {cause}));
    return;
  }
  Arrays expected;
  if (recorded.contains("output")) {
    expected.push_back(recorded_array(recorded["output"], recorded["output_dtype"]));
  } else {
    for (const char* name : {"x", "w"}) {
      if (recorded["grads"].contains(name)) expected.push_back(recorded_array(recorded["grads"][name]));
    }
  }
  const Arrays actual = run(recorded, compiled);
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].dtype(), expected[i].dtype());
    EXPECT_TRUE(all_close(actual[i], expected[i], 2e-7));
  }
}

TEST(Collectives, ReplayJax) {
  const Json cases = recorded_cases("collectives");
  ASSERT_EQ(cases.size(), 156);
  for (const Json& recorded : cases) {
    SCOPED_TRACE(recorded.dump());
    EXPECT_NO_THROW(replay(with_differences(cases, recorded), false));
    EXPECT_NO_THROW(replay(with_differences(cases, recorded), true)) << "under jit";
  }
}

TEST(Collectives, PmapInPmapEqualsTheOtherNestings) {
  int replayed = 0;
  for (Json recorded : recorded_cases("collectives")) {
    if (recorded["maps"] != Json({"vmap:i", "vmap:j"})) continue;
    recorded["maps"] = {"pmap:i", "pmap:j"};
    SCOPED_TRACE(recorded.dump());
    EXPECT_NO_THROW(replay(recorded, false));
    ++replayed;
  }
  EXPECT_EQ(replayed, 11);
}

}  // namespace
}  // namespace shoal::test
