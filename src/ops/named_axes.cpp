#include "ops/named_axes.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/fail.h"

namespace shoal::detail {
namespace {

thread_local std::vector<MapAxis> bound_axes;

}  // namespace

AxisBinding::AxisBinding(MapAxis axis) { bound_axes.push_back(std::move(axis)); }
AxisBinding::~AxisBinding() { bound_axes.pop_back(); }

MapAxis bound_axis(std::string_view caller, const std::string& name) {
  std::string others;
  for (const MapAxis& axis : bound_axes | std::views::reverse) {
    if (axis.name.empty()) continue;
    if (axis.name == name) return axis;
    others += fmt::format("{}\"{}\"", others.empty() ? " The bound names are " : ", ", axis.name);
  }
  fail(
      "{0}: the axis name \"{1}\" is unbound. Call it inside a pmap or vmap with .axis_name = \"{1}\".{2}{3}",
      caller, name, others, others.empty() ? "" : ".");
}

Attributes attributes_of(const MapAxis& axis) {
  return {{std::string(kAxisName), axis.name}, {std::string(kAxisSize), axis.size}};
}

bool is_along(const Attributes& attributes, const std::string& name) {
  return attributes.find(kAxisName) != nullptr && attributes.find(kMeshAxis) == nullptr &&
         attributes.text(kAxisName) == name;
}

bool uses_axis(const Node& node, const std::string& name) {
  return is_along(node.attributes, name) ||
         std::ranges::any_of(nested_graphs(node.attributes), [&](const GraphPtr& graph) {
           return std::ranges::any_of(graph->nodes(),
                                      [&](const Node& inner) { return uses_axis(inner, name); });
         });
}

}  // namespace shoal::detail
