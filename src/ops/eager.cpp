#include "ops/eager.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/denormals.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "ops/promotion.h"
#include "shoal/detail/eager_limit.h"

namespace shoal::detail {
namespace {

thread_local const WaitLimit* eager_limit = nullptr;

/// An op follows its operands, and to a GPU before the host.
DeviceImpl& device_for(const Arrays& inputs) {
  DeviceImpl* chosen = nullptr;
  for (const Array& x : inputs) {
    const auto* stored = held_as<Stored>(x);
    if (stored != nullptr && (chosen == nullptr || (chosen->is_host() && !stored->device->is_host())))
      chosen = stored->device;
  }
  return chosen != nullptr ? *chosen : default_device();
}

Arrays run_kernel(DeviceImpl& device, const KernelSpec& spec, const std::vector<Stored>& inputs,
                  const Types& types, bool has_effects) {
  std::vector<const std::byte*> reads;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    reads.push_back(inputs[i].data.get() +
                    spec.inputs[i].offset * static_cast<std::int64_t>(size_of(spec.inputs[i].dtype)));
  }
  Arrays outputs;
  std::vector<std::byte*> writes;
  for (const Type& type : types) {
    Stored stored{device.allocate(type.bytes()), &device};
    writes.push_back(stored.data.get());
    outputs.push_back(make_array(type, std::move(stored)));
  }
  if (has_effects || std::ranges::any_of(types, [](const Type& type) { return type.size() > 0; })) {
    const KernelPtr kernel = bind_op(device.backend(), spec);
    const Buffer scratch = device.allocate(kernel->scratch_bytes());
    const FlushDenormals flush;
    const Team team = team_of(host_devices());
    const WaitLimit limit = eager_limit == nullptr ? WaitLimit{} : *eager_limit;
    kernel->run({reads, writes, scratch.get(), {.team = team, .wait = limit, .device = &device}});
    device.finish(limit);
  }
  return outputs;
}

/// Runs a fused loop of one op, or a copy if `node` is null.
Array run_loop(DeviceImpl& device, const Node* node, std::vector<Layout> layouts,
               const std::vector<Stored>& inputs, const Type& output) {
  const auto body = std::make_shared<Graph>();
  for (const Layout& layout : layouts) body->add_input({layout.dtype});
  body->set_outputs(node == nullptr
                        ? body->inputs()
                        : body->add_node({node->op, node->attributes, body->inputs()}, {{output.dtype}}));
  const KernelSpec spec{std::string(kFusedOp),
                        {{"body", GraphPtr(body)}},
                        std::move(layouts),
                        {{output.dtype, {output.size()}}}};
  return run_kernel(device, spec, inputs, {output}, false).front();
}

Arrays run_view(const Op& op, const Attributes& attributes, const Array& input, const Types& types) {
  const Stored source = resident(input);
  Arrays outputs;
  for (const Type& type : types) {
    // Strides can express every view of a dense array.
    const Layout layout = op.view(attributes, Layout::dense(type_of(input)), outputs.size()).value();
    const bool shares = layout.is_dense() && layout.size() > 0;
    outputs.push_back(shares ? make_array(type, advanced(source, layout.offset * size_of(type.dtype)))
                             : run_loop(*source.device, nullptr, {layout}, {source}, type));
  }
  return outputs;
}

}  // namespace

EagerLimit::EagerLimit(const WaitLimit& limit) : outer_(std::exchange(eager_limit, &limit)) {}
EagerLimit::~EagerLimit() { eager_limit = outer_; }

Arrays run_now(const Op& op, const Attributes& attributes, const Arrays& inputs, const Types& outputs) {
  if (op.view) return run_view(op, attributes, inputs.front(), outputs);
  DeviceImpl& device = device_for(inputs);
  if (!can_run(device.backend(), op, attributes, types_of(inputs)))
    return substitute(device.backend(), op, attributes, inputs);

  std::vector<Stored> stored;
  std::vector<Layout> layouts;
  for (const Array& x : inputs) {
    stored.push_back(within_reach(device, resident(x), x.nbytes()));
    const Layout dense = Layout::dense(type_of(x));
    layouts.push_back(op.elementwise ? dense.broadcast(outputs.front().shape) : dense);
  }
  const Node node{op.name, attributes};
  if (op.elementwise) return {run_loop(device, &node, std::move(layouts), stored, outputs.front())};
  return run_kernel(device, {op.name, attributes, std::move(layouts), outputs}, stored, outputs,
                    has_effects(node));
}

bool can_run(const Backend& backend, const Op& op, const Attributes& attributes, const Types& inputs) {
  return op.view || op.kernel || backend.has_kernel(op.name, attributes, inputs);
}

Arrays substitute(const Backend& backend, const Op& op, const Attributes& attributes, const Arrays& inputs) {
  const Types types = types_of(inputs);
  Types wide_types = types;
  for (Type& type : wide_types) type.dtype = is_half(type.dtype) ? DType::f32 : type.dtype;
  // A nested graph fixes its operands' dtypes.
  if (wide_types != types && nested_graphs(attributes).empty() &&
      (op.decompose || can_run(backend, op, attributes, wide_types))) {
    Arrays outputs = apply_op(op, attributes, convert(inputs, wide_types));
    return convert(outputs, op.infer(attributes, types));
  }
  if (!op.decompose)
    fail("{}: there is no kernel for ({}). Convert the operands with astype.", op.name, to_string(types));
  return convert(op.decompose(attributes, inputs), op.infer(attributes, types));
}

KernelPtr bind_op(const Backend& backend, const KernelSpec& spec) {
  if (spec.op != kFusedOp) {
    if (const Op& op = find_op(spec.op); op.kernel) return op.kernel(spec, backend);
  }
  return backend.bind(spec);
}

}  // namespace shoal::detail
