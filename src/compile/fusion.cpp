#include "compile/fusion.h"

#include <memory>
#include <unordered_map>
#include <unordered_set>

namespace shoal::detail {

void Loop::mark_reads(std::vector<bool>& read) const {
  std::unordered_set<BlockId> own;
  for (const Member& member : members) {
    for (const Operand& input : member.inputs) {
      if (!own.contains(input.block)) read[input.block] = true;
    }
    own.insert(member.result);
  }
}

Task Loop::task(const std::vector<bool>& kept) const {
  const auto body = std::make_shared<Graph>();
  Task task{{std::string(kFusedOp), {{"body", GraphPtr(body)}}, {}, {}}};
  std::unordered_map<BlockId, ValueId> results;
  const auto value_of = [&](const Operand& operand) {
    if (const auto own = results.find(operand.block); own != results.end()) return own->second;
    for (std::size_t i = 0; i < task.reads.size(); ++i) {
      if (task.reads[i] == operand.block && task.spec.inputs[i].collapsed() == operand.layout.collapsed())
        return body->inputs()[i];
    }
    task.reads.push_back(operand.block);
    task.spec.inputs.push_back(operand.layout);
    return body->add_input({operand.layout.dtype});
  };

  ValueIds outputs;
  for (const Member& member : members) {
    ValueIds values;
    for (const Operand& input : member.inputs) values.push_back(value_of(input));
    if (member.node != nullptr) {
      values = body->add_node({member.node->op, member.node->attributes, values}, {{member.dtype}});
      task.scope = member.node->annotation.scope;
    }
    results[member.result] = values.front();
    if (!kept[member.result]) continue;
    outputs.push_back(values.front());
    task.writes.push_back(member.result);
    task.spec.outputs.push_back({member.dtype, {size}});
  }
  body->set_outputs(outputs);
  return task;
}

}  // namespace shoal::detail
