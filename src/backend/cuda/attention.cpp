// Flash attention in 16 bits on cuDNN, through its front end. Where cuDNN declines, the op is decomposed.

#include <array>
#include <unordered_map>

#include <cudnn_frontend.h>

#include "backend/cuda/cudnn_handle.h"
#include "backend/cuda/device.h"
#include "backend/cuda/registry.h"
#include "base/log.h"
#include "base/numeric.h"
#include "graph/graph.h"

namespace shoal::detail::cuda {
namespace {

namespace fe = cudnn_frontend;
using Plan = std::shared_ptr<const fe::graph::Graph>;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/// cuDNN knows each operand by its number: the inputs from 1 on, and then the outputs.
class Builder {
 public:
  Builder(const Attributes& attributes, const Types& inputs, const Card& card)
      : attributes_(attributes), inputs_(inputs) {
    graph_->set_io_data_type(inputs[0].dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(card.architecture());
    for (const Type& type : inputs) {
      fe::graph::Tensor_attributes tensor;
      tensors_.push_back(graph_->tensor(describe(tensor, type.shape)));
    }
    inputs.size() == 3 ? add_forward() : add_backward();
  }

  /// Null, with a line in the log, if cuDNN declines.
  Plan build(cudnnHandle_t handle) {
    fe::error_t status = graph_->build(handle, {fe::HeurMode_t::A});
    if (status.is_good()) return graph_;
    log_or_default({})(
        fmt::format("cuDNN declines attention over ({}), which will be slower and take more memory: {}",
                    to_string(inputs_), status.get_message()));
    return nullptr;
  }

 private:
  /// Sequences are [batch, positions, heads, depth], and log-sums [batch, heads, positions]. cuDNN lists the
  /// heads before the positions in both.
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, const Shape& shape) {
    tensor.set_uid(++numbered_);
    if (shape.size() == 3) {
      return tensor.set_dim({shape[0], shape[1], shape[2], 1})
          .set_stride({shape[1] * shape[2], shape[2], 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    }
    return tensor.set_dim({shape[0], shape[2], shape[1], shape[3]})
        .set_stride({shape[1] * shape[2] * shape[3], shape[3], shape[2] * shape[3], 1});
  }

  template <class Options>
  [[nodiscard]] Options options() const {
    Options options;
    options.set_attn_scale(static_cast<float>(attributes_.number("scale")));
    if (attributes_.flag("causal")) {
      // The last query sees every key. More kernels exist for the other alignment, which is the same on a
      // square.
      const bool square = inputs_[0].shape[1] == inputs_[1].shape[1];
      options
          .set_diagonal_alignment(square ? fe::DiagonalAlignment_t::TOP_LEFT
                                         : fe::DiagonalAlignment_t::BOTTOM_RIGHT)
          .set_diagonal_band_right_bound(0);
    }
    return options;
  }

  void add_forward() {
    const Shape& query = inputs_[0].shape;
    const auto [result, log_sums] =
        graph_->sdpa(tensors_[0], tensors_[1], tensors_[2],
                     options<fe::graph::SDPA_attributes>().set_generate_stats(true));
    describe(*result, query).set_output(true);
    describe(*log_sums, {query[0], query[2], query[1]}).set_output(true);
  }

  void add_backward() {
    const std::array gradients = graph_->sdpa_backward(
        tensors_[0], tensors_[1], tensors_[2], tensors_[3], tensors_[5], tensors_[4],
        options<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(true));
    for (std::size_t i = 0; i < gradients.size(); ++i)
      describe(*gradients[i], inputs_[i].shape).set_output(true);
  }

  const Attributes& attributes_;
  const Types& inputs_;
  std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
  std::vector<Tensor> tensors_;
  std::int64_t numbered_ = 0;
};

/// Building takes long, and every layer of a model asks for the same.
Plan plan_for(Card& card, const Attributes& attributes, const Types& inputs) {
  static std::mutex mutex;
  static auto& plans = *std::make_unique<std::map<std::pair<const Card*, std::string>, Plan>>().release();
  const std::pair key{&card, to_string(attributes) + to_string(inputs)};
  const std::lock_guard lock(mutex);
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  cudnnHandle_t handle = card.queue().handle<Cudnn>().handle;
  return plans[key] = Builder(attributes, inputs, card).build(handle);
}

class Attention final : public Kernel {
 public:
  explicit Attention(const KernelSpec& spec) : attributes_(spec.attributes) {
    for (const Layout& input : spec.inputs) inputs_.push_back({input.dtype, input.shape});
    workspace_bytes_ = workspace_of(*plan_for(first_card(), attributes_, inputs_));
  }

  void run(const KernelCall& call) const override {
    Queue& queue = queue_of(call.context);
    const Plan plan = plan_for(queue.card(), attributes_, inputs_);
    if (!plan || workspace_of(*plan) > workspace_bytes_)
      fail<Error>("cuDNN's attention differs from card to card. Use cards of one kind.");
    std::unordered_map<std::int64_t, void*> operands;
    for (const std::byte* input : call.inputs)
      operands.emplace(operands.size() + 1, const_cast<std::byte*>(input));
    for (std::byte* output : call.outputs) operands.emplace(operands.size() + 1, output);
    std::byte* const workspace = pointer_to(round_up(address_of(call.scratch), kWorkspaceAlignment));
    check_status(plan->execute(queue.handle<Cudnn>().handle, operands, workspace));
  }

  /// The workspace can be as large as the scores, so the memory plan has to know of it.
  [[nodiscard]] std::size_t scratch_bytes() const override { return workspace_bytes_ + kWorkspaceAlignment; }

 private:
  static constexpr std::int64_t kWorkspaceAlignment = 256;

  static void check_status(fe::error_t status) {
    if (status.is_bad())
      fail<Error>("cuDNN's attention failed: {}. Set CUDNN_LOGLEVEL_DBG=1 to see why.", status.get_message());
  }

  static std::int64_t workspace_of(const fe::graph::Graph& plan) {
    std::int64_t bytes = 0;
    check_status(plan.get_workspace_size(bytes));
    return bytes;
  }

  Attributes attributes_;
  Types inputs_;
  std::int64_t workspace_bytes_ = 0;
};

bool has_plan(const Attributes& attributes, const Types& inputs) {
  constexpr int kAmpere = 80;
  constexpr std::int64_t kDepthGranule = 8;
  return is_half(inputs[0].dtype) && inputs[0].size() > 0 && inputs[0].shape[3] % kDepthGranule == 0 &&
         first_card().architecture() >= kAmpere && plan_for(first_card(), attributes, inputs) != nullptr;
}

const Registration kAttention({"attention", bind_kernel<Attention>, has_plan});
const Registration kAttentionGradient({"attention_grad", bind_kernel<Attention>, has_plan});

}  // namespace
}  // namespace shoal::detail::cuda
