#include "compile/compile.h"

#include "compile/memory_plan.h"
#include "compile/simplify.h"
#include "ops/eager.h"

namespace shoal::detail {

Program compile(const Graph& graph, const Backend& backend, const std::vector<bool>& donated) {
  verify(graph, [](const Node& node, const Types& inputs) {
    return find_op(node.op).infer(node.attributes, inputs);
  });
  const Graph simplified = simplify(graph, backend);
  const Schedule scheduled = schedule(simplified, backend);

  Program program{graph.input_types(), graph.output_types(), {}, scheduled.constants, {}};
  for (const Task& task : scheduled.tasks) {
    program.steps.push_back({task.spec, task.scope, bind_op(backend, task.spec),
                             std::vector<Address>(task.reads.size()),
                             std::vector<Address>(task.writes.size())});
  }
  plan_memory(scheduled, donated, program);
  return program;
}

}  // namespace shoal::detail
