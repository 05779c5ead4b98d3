#pragma once

// Predicting with one trained model or with several as one, here or on a cluster's workers.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/images.h"
#include "shoal/run.h"
#include "shoal/session.h"
#include "shoal/tables.h"

namespace shoal::serve {

/// One of a model's inputs, for one example.
struct NamedInput {
  std::string name;
  DType dtype = DType::f32;
  Shape shape{};
};

/// What a model takes and answers.
struct Signature {
  /// Of one example.
  DType dtype = DType::f32;
  Shape shape{};
  /// A classifier's, in the order of the outputs.
  std::vector<std::string> labels{};
  /// Set if an example is the features of a table's row.
  std::optional<data::Preparation> table{};
  /// If there are any, an example is the elements of these, one after another as f64.
  std::vector<NamedInput> inputs{};
  /// Of one example's answer, if there are no labels. The model gives it flat.
  Shape output_shape{1};
  /// For image files of more than 8 bits; see `data::ImageDecoding`.
  double white_level = data::kWhiteOf16Bits;
  /// For image files of another size.
  data::ImageFit fit{};

  [[nodiscard]] std::int64_t outputs() const {
    return labels.empty() ? element_count(output_shape) : std::ssize(labels);
  }
};

struct Member {
  /// `forward(model, inputs)` gives a classifier's logits or a regression's values, as [rows, outputs]. Its
  /// rows must not depend on each other.
  template <class Model, class Forward>
  static Member of(std::string name, Signature signature, const Model& model, Forward forward) {
    return {std::move(name), std::move(signature), tree_leaves(model),
            [like = detail::skeleton_of(model), forward = std::move(forward)](const Arrays& leaves,
                                                                              const Array& inputs) {
              return forward(tree_unflatten(like, leaves), inputs);
            }};
  }

  /// For messages.
  std::string name;
  Signature signature;
  Arrays weights;
  std::function<Array(const Arrays& weights, const Array& inputs)> forward;
};

/// What an ensemble of `members` takes and answers. Tables that were prepared differently give their features
/// side by side, and a regression has the first member's units. Throws, naming it, for a member with other
/// inputs or labels than the first.
Signature joint_signature(const std::vector<Member>& members);

/// A device of this process, or of the server at `target`.
struct Site {
  /// As for a DeviceScope: "/cpu:0".
  std::string device;
  std::string target{};
};
std::vector<Site> sites_of(const std::vector<Device>& devices);
/// Every device of the job "worker". All tasks of the cluster have to be running.
std::vector<Site> sites_of(const flow::ClusterSpec& cluster, const WaitLimit& limit = {});

/// A vote answers each class's share of the votes. The mean breaks ties, as a thousandth of a vote.
enum class Combine : std::uint8_t { mean, vote };

struct EnsembleOptions {
  Combine combine = Combine::mean;
  /// The members take them in turn. This process's devices when empty.
  std::vector<Site> sites{};
  /// Gives each member a graph of its own, and answers without those that are dead or slow. Otherwise all
  /// are one placed graph. For a member whose site is in this process, a process is started, and started
  /// again if it dies.
  bool between_graph = false;
  /// How long an answer waits for the others, once one member has given its own.
  Seconds member_timeout{1};
  /// The `shoal` command, which those processes run.
  std::string command = "shoal";
  /// Called on any thread.
  Log log{};
  /// For the start, and for each call that brings none.
  WaitLimit wait{};
};

struct Prediction {
  /// f32 [rows, outputs]: the probabilities of the labels, or a regression's values as its loss has them.
  Array outputs;
  /// The same from each member. No array for one that did not answer.
  Arrays members;
};

/// Any number of threads may call it at once. Copies share the members, whose processes end with the last.
class Ensemble {
 public:
  /// Returns once all members are ready.
  explicit Ensemble(const std::vector<Member>& members, const EnsembleOptions& options = {});

  [[nodiscard]] const Signature& signature() const;
  [[nodiscard]] const std::vector<std::string>& names() const;

  /// `inputs` has one row or more. Each new number of rows compiles once. Throws TaskLost if it cannot answer
  /// for lack of a server; one placed graph then has to be made anew.
  Prediction operator()(const Array& inputs, const std::optional<WaitLimit>& limit = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shoal::serve
