#pragma once

// How a Trainer spreads one model over many devices. The model's code stays as it is for one device.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/array.h"
#include "shoal/named_enum.h"

namespace shoal {

/// Which of a model's arrays are cut along the tensor axis. What is computed from them follows, and whatever
/// is not listed is whole on every device. Any choice gives the right result; a good one communicates little.
///
/// A path is as in a checkpoint, and `*` stands for one name or index: "blocks.*.expand".
class TensorSplits {
 public:
  struct Rule {
    std::string path;
    /// A negative one counts from the end.
    int axis = 0;
    /// The axis is this many equal groups, each of which is cut by itself.
    std::int64_t groups = 1;
    /// If positive, a group is this many attention heads, which the devices have to share evenly.
    std::int64_t heads = 0;
    /// The model need not have such an array.
    bool optional = false;

    [[nodiscard]] bool matches(std::string_view array) const;
  };

  /// An nn::Dense or nn::Conv by its outputs. The result stays split, ready for a layer cut by `rows`.
  TensorSplits& columns(const std::string& layer);
  /// An nn::Dense by its inputs. The devices sum their results.
  TensorSplits& rows(const std::string& layer);
  /// An nn::MultiHeadAttention of `count` heads.
  TensorSplits& heads(const std::string& layer, std::int64_t count);
  /// An nn::Embedding by its entries. The logits of `attend`, and a cross-entropy on them, stay split too.
  TensorSplits& vocabulary(const std::string& layer);
  /// Any array. The last rule that matches a path counts.
  TensorSplits& add(Rule rule);

  [[nodiscard]] const std::vector<Rule>& rules() const { return rules_; }

 private:
  std::vector<Rule> rules_;
};

/// `x`, which on a mesh is cut along `axis` among the devices of the tensor axis. Convolutions and pooling of
/// images that are cut by rows exchange only the rows at the edges. Anywhere else it does nothing.
Array split_across_tensor_axis(const Array& x, int axis);

/// What the replicas of a mesh share out, rather than each keep whole (ZeRO).
enum class Zero : std::uint8_t {
  none,
  /// The optimizer's state.
  optimizer,
  /// The optimizer's state, the weights and their gradients.
  parameters,
};
const EnumNames& names_of(Zero);

/// The order of a pipeline's passes.
enum class PipelineSchedule : std::uint8_t {
  /// "1f1b": a stage holds no more micro-batches than there are stages.
  one_forward_one_backward,
  /// All forward passes come first.
  gpipe,
};
const EnumNames& names_of(PipelineSchedule);

/// The settings of the mesh that a Trainer lays over all the devices of a job: the sizes of its three axes,
/// and what is split along each. For a mesh with axes of your own, see `sharding::Mesh`.
struct Mesh {
  /// Replicas, each of which takes some shards of a batch. 0 takes as many as the devices allow.
  int data = 0;
  /// Devices that share each layer, as `splits` says.
  int tensor = 1;
  /// Stages, each with some of the layers. A layer is what runs under one outermost NamedScope. The shards of
  /// a replica go through the stages as micro-batches.
  int pipe = 1;

  /// Raise it when the optimizer's state, or the weights too, do not fit on each device.
  NamedEnum<Zero> zero = Zero::none;
  NamedEnum<PipelineSchedule> schedule = PipelineSchedule::one_forward_one_backward;
  TensorSplits splits{};

  /// Takes the sizes from text such as "data=2,tensor=2,pipe=2". An axis that is left out has size 1.
  void parse_sizes(std::string_view text);
  /// In that form, without the axes of size 1, unless all are.
  [[nodiscard]] std::string sizes() const;
  /// Whether no device holds all weights and all of the optimizer's state.
  [[nodiscard]] bool splits_state() const { return tensor > 1 || pipe > 1 || zero != Zero::none; }
};

}  // namespace shoal
