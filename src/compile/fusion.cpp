#include "compile/fusion.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "runtime/axis_view.h"

namespace shoal::detail {
namespace {

/// Whether `reader` reads a result of `writer` through a layout that `counts`.
bool any_read(const Loop& writer, const Loop& reader, FunctionRef<bool(const Layout&)> counts) {
  std::unordered_set<BlockId> results;
  for (const Loop::Member& member : writer.members) results.insert(member.result);
  return std::ranges::any_of(reader.members, [&](const Loop::Member& member) {
    return std::ranges::any_of(member.inputs, [&](const Operand& input) {
      return results.contains(input.block) && counts(input.layout);
    });
  });
}

}  // namespace

std::int64_t Loop::count(Per per) const {
  return per == Per::element ? size : per == Per::row ? size / width : width;
}

bool Loop::is_short() const {
  constexpr std::int64_t kShort = 4096;
  // Looking for a loop to join takes time for each member.
  constexpr std::size_t kMostMembers = 256;
  return width == 0 && size <= kShort && members.size() <= kMostMembers;
}

bool Loop::feeds(const Loop& later) const {
  return any_read(*this, later, [](const Layout& /*layout*/) { return true; });
}

bool Loop::can_fuse_with(const Loop& later) const {
  return later.size == size && !any_read(*this, later, [&](const Layout& layout) {
           return !role_of_reader(*this, Per::element, layout);
         });
}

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
  if (width > 0) task.spec.attributes = task.spec.attributes.with("width", width);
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
      const Attributes attributes = member.node->attributes.find("axes") == nullptr
                                        ? member.node->attributes
                                        : Attributes{{"axes", Shape{member.per == Per::row ? 1 : 0}}};
      values = body->add_node({member.node->op, attributes, values}, {{member.dtype}});
      task.scope = member.node->annotation.scope;
    }
    results[member.result] = values.front();
    if (!kept[member.result]) continue;
    outputs.push_back(values.front());
    task.writes.push_back(member.result);
    task.spec.outputs.push_back({member.dtype, {count(member.per)}});
  }
  body->set_outputs(outputs);
  return task;
}

std::optional<Role> role_of_reader(const Loop& loop, Loop::Per result, const Layout& layout) {
  if (result == Loop::Per::column) return std::nullopt;
  if (layout.is_dense() && layout.size() == loop.count(result)) return Role{loop.size, loop.width, result};
  if (result == Loop::Per::element) return std::nullopt;
  const Layout along_rows{layout.dtype, {loop.count(result), loop.width}, {1, 0}};
  return layout.collapsed() == along_rows ? std::optional(Role{loop.size, loop.width}) : std::nullopt;
}

std::optional<Role> role_of_reduction(const Node& node, const Type& input, const Backend& backend) {
  const LoopLimits limits = backend.loop_limits();
  if (input.dtype != DType::f32 || (node.op != "reduce_sum" && node.op != "reduce_max")) return std::nullopt;
  // The simplifier has left only reductions over adjacent axes.
  const Shape& axes = node.attributes.integers("axes");
  if (axes.empty()) return std::nullopt;
  const auto [outer, extent, inner] = AxisView::around(input.shape, axes.front(), std::ssize(axes));
  if (input.size() == 0 || extent == 1) return std::nullopt;
  if (outer == 1 && node.op == "reduce_sum" && inner >= limits.fewest_columns && inner <= limits.most_columns)
    return Role{input.size(), inner, Loop::Per::column};
  if (outer > 1 && inner == 1 && extent <= limits.row_width)
    return Role{input.size(), extent, Loop::Per::row};
  return std::nullopt;
}

}  // namespace shoal::detail
