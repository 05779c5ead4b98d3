#include <fmt/core.h>

#include "base/text.h"
#include "graph/graph.h"

namespace shoal::detail {
namespace {

struct AttributeText {
  std::string operator()(DType dtype) const { return std::string(name_of(dtype)); }
  std::string operator()(const std::string& text) const { return fmt::format("\"{}\"", text); }
  std::string operator()(const Shape& values) const { return to_string(values); }
  std::string operator()(const Blob& blob) const { return fmt::format("<{}>", format_bytes(blob.size)); }
  std::string operator()(const GraphPtr& graph) const { return to_string(*graph); }
  template <class Number>
  std::string operator()(Number number) const {
    return fmt::format("{}", number);
  }
};

std::string uses(const ValueIds& values) {
  return join(values, [](ValueId value) { return fmt::format("%{}", value); });
}

std::string definitions(const Graph& graph, const ValueIds& values) {
  return join(values,
              [&](ValueId value) { return fmt::format("%{}: {}", value, to_string(graph.type(value))); });
}

std::string node_text(const Graph& graph, const Node& node) {
  std::string text = fmt::format("{} = {}{}({})", definitions(graph, node.outputs), node.op,
                                 to_string(node.attributes), uses(node.inputs));
  if (!node.annotation.device.empty()) text += fmt::format(" on {}", node.annotation.device);
  if (!node.annotation.scope.empty()) text += fmt::format("  # {}", node.annotation.scope);
  text += '\n';
  for (const auto& [name, value] : node.attributes) {
    if (std::holds_alternative<GraphPtr>(value))
      text += indent(name + ": " + std::visit(AttributeText{}, value));
  }
  return text;
}

}  // namespace

std::string to_string(const Attributes& attributes) {
  std::string text;
  for (const auto& [name, value] : attributes) {
    if (std::holds_alternative<GraphPtr>(value)) continue;
    text += fmt::format("{}{}={}", text.empty() ? "{" : ", ", name, std::visit(AttributeText{}, value));
  }
  return text.empty() ? text : text + "}";
}

std::string to_string(const Graph& graph) {
  std::string body;
  for (const Node& node : graph.nodes()) body += node_text(graph, node);
  body += fmt::format("return {}\n", uses(graph.outputs()));
  return fmt::format("graph({}) {{\n{}}}\n", definitions(graph, graph.inputs()), indent(body));
}

}  // namespace shoal::detail
