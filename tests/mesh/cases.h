#pragma once

// Models of any type as one type, so that a test can take each through many meshes.

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "support/files.h"
#include "train/fixture.h"

namespace shoal::test {

struct Case {
  std::string name;
  NamedArrays model;
  std::function<nn::Loss(NamedArrays&, const data::Examples&, nn::Pass&)> loss;
  /// With a batch of 8, the second is short.
  data::Source<data::Examples> source;
  TensorSplits splits;

  template <class Model, class Loss>
  static Case of(std::string name, const Model& model, Loss loss, data::Source<data::Examples> source,
                 TensorSplits splits) {
    const auto by_name = [like = detail::skeleton_of(model), loss](
                             NamedArrays& named, const data::Examples& batch, nn::Pass& pass) {
      Arrays leaves;
      for (const std::string& path : tree_paths(like)) leaves.push_back(named.at(path));
      Model typed = tree_unflatten(like, leaves);
      nn::Loss result = loss(typed, batch, pass);
      named = tree_to_named(typed);
      return result;
    };
    return {std::move(name), tree_to_named(model), by_name, std::move(source), std::move(splits)};
  }

  /// On the first devices. `options` has a batch of 8 in 4 shards unless it says otherwise.
  [[nodiscard]] Trainer<NamedArrays, data::Examples> trainer(Mesh mesh, optim::Optimizer optimizer,
                                                             TrainerOptions options = {.batch = 8,
                                                                                       .shards = 4}) const;
  /// Those of each of two steps, by step and path, at weights that stay as they are.
  [[nodiscard]] NamedArrays gradients(const Mesh& mesh,
                                      TrainerOptions options = {.batch = 8, .shards = 4}) const;
};

/// With dropout, and deferred weights. `kind` is as in a Spec, or "own" for the model in examples/.
Case built_in(const std::string& kind);
Case built_in(const models::Spec& spec, std::int64_t examples);
data::Source<data::Examples> random_tokens(std::int64_t examples, std::int64_t length, int vocabulary);

/// Every mesh up to 2x2x2 that splits the state, with ZeRO at both levels where there are replicas.
std::vector<Mesh> all_meshes();
std::string describe(const Mesh& mesh);

/// Every array is within `tolerance` of its own largest element.
::testing::AssertionResult all_near(const NamedArrays& actual, const NamedArrays& expected,
                                    double tolerance = 1e-5);

}  // namespace shoal::test
