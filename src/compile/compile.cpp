#include "compile/compile.h"

#include "compile/memory_plan.h"
#include "compile/simplify.h"
#include "ops/eager.h"
#include "ops/named_axes.h"

namespace shoal::detail {
namespace {

Step step_of(const Task& task, const Backend& backend) {
  Step step{task.spec, task.scope, bind_op(backend, task.spec), std::vector<Address>(task.reads.size()),
            std::vector<Address>(task.writes.size())};
  if (task.spec.op == kFusedOp) return step;
  if (const Op& op = find_op(task.spec.op); op.flops != nullptr) step.flops = op.flops(task.spec);
  step.communicates = task.spec.attributes.find(kMeshAxis) != nullptr && !task.reads.empty();
  return step;
}

}  // namespace

Program compile(const Graph& graph, const Backend& backend, const std::vector<bool>& donated) {
  verify(graph, [](const Node& node, const Types& inputs) {
    return find_op(node.op).infer(node.attributes, inputs);
  });
  const Graph simplified = simplify(graph, backend);
  const Schedule scheduled = schedule(simplified, backend);

  Program program{graph.input_types(), graph.output_types(), {}, scheduled.constants, {}};
  for (const Task& task : scheduled.tasks) program.steps.push_back(step_of(task, backend));
  plan_memory(scheduled, donated, backend, program);
  for (const Block& block : scheduled.blocks) {
    if (block.address.space == Address::Space::constant) program.constant_bytes.push_back(block.bytes);
  }
  program.launcher = backend.launcher(program);
  return program;
}

}  // namespace shoal::detail
