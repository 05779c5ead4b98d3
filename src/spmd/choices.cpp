#include "spmd/choices.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/fail.h"
#include "base/text.h"
#include "spmd/grid.h"

namespace shoal::detail::spmd {
namespace {

constexpr std::size_t kSuggestions = 3;

TensorSplits::Rule resolved(TensorSplits::Rule rule, const std::string& path, const Type& type) {
  if (rule.axis < 0) rule.axis += type.rank();
  if (rule.axis < 0 || rule.axis >= type.rank() ||
      type.shape[rule.axis] % (rule.groups * std::max<std::int64_t>(rule.heads, 1)) != 0) {
    fail(
        "TensorSplits: \"{}\" is {}, which has no such axis, or not one of {} group(s) of {} head(s). "
        "Correct its rule.",
        path, to_string(type), rule.groups, rule.heads);
  }
  return rule;
}

bool splits_an_activation(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return node.op == "split_across_tensor_axis" ||
           std::ranges::any_of(nested_graphs(node.attributes),
                               [](const GraphPtr& body) { return splits_an_activation(*body); });
  });
}

double distance(const Mesh& a, const Mesh& b) {
  const auto apart = [](double x, double y) { return std::abs(std::log(x / y)); };
  // Replicas are the easiest thing to do without.
  return apart(a.tensor, b.tensor) + apart(a.pipe, b.pipe) + apart(a.data, b.data) / 4;
}

}  // namespace

Choices::Choices(const WholeStep& whole_step, const TensorSplits& splits)
    : step_(whole_step),
      layers_(layers_of(*whole_step.typical, whole_step.leaves())),
      rules_(whole_step.leaves()) {
  for (const TensorSplits::Rule& rule : splits.rules()) {
    bool used = rule.optional;
    for (std::size_t leaf = 0; leaf < whole_step.leaves(); ++leaf) {
      if (!rule.matches(whole_step.paths[leaf])) continue;
      used = true;
      if (!whole_step.assigned[leaf])
        rules_[leaf] = resolved(rule, whole_step.paths[leaf], whole_step.variables[leaf]);
    }
    if (!used) {
      fail("TensorSplits: the model has no array \"{}\". Use one of these paths: {}.", rule.path,
           join(whole_step.paths, std::identity()));
    }
  }
}

std::optional<Split> Choices::tensor_split(std::size_t leaf, int members) const {
  const std::optional<TensorSplits::Rule>& rule = rules_[leaf];
  if (!rule || members == 1) return std::nullopt;
  return Split::even(rule->axis, step_.variables[leaf].shape[rule->axis], members, rule->groups);
}

std::string Choices::objection_to_tensor(int members) const {
  if (std::ranges::all_of(rules_, std::logical_not()) && !splits_an_activation(*step_.typical))
    return "nothing in this model is marked for the tensor axis; see Mesh::splits";
  for (std::size_t leaf = 0; leaf < rules_.size(); ++leaf) {
    const std::optional<TensorSplits::Rule>& rule = rules_[leaf];
    if (rule && rule->heads % members != 0)
      return fmt::format("{} attention heads do not divide among tensor={}", rule->heads, members);
    if (const Type& type = step_.variables[leaf]; rule && type.shape[rule->axis] / rule->groups < members)
      return fmt::format("\"{}\", {}, is too small to split among tensor={}", step_.paths[leaf],
                         to_string(type), members);
  }
  return "";
}

std::string Choices::objection(const Mesh& mesh, const Machines& machines) const {
  const Grid grid(mesh);
  if (grid.ranks() != machines.devices()) {
    return fmt::format("it takes {} devices, and there {} {}{}", grid.ranks(),
                       machines.devices() == 1 ? "is" : "are", machines.devices(),
                       machines.processes > 1 ? fmt::format(", {} in each of {} workers",
                                                            machines.devices_each, machines.processes)
                                              : "");
  }
  if (mesh.pipe > 1 && layers_.empty())
    return "this model has no layers to make stages of; put each under a NamedScope";
  if (mesh.pipe > 1 && mesh.pipe > std::ssize(layers_))
    return fmt::format("pipe={} is more stages than the model has layers, which is {}", mesh.pipe,
                       layers_.size());
  if (!grid.block(machines.devices_each))
    return fmt::format("workers of {} devices each do not tile it", machines.devices_each);
  return mesh.tensor > 1 ? objection_to_tensor(mesh.tensor) : "";
}

std::vector<Mesh> Choices::meshes(const Mesh& like, const Machines& machines) const {
  std::vector<Mesh> valid;
  Mesh mesh = like;
  const int devices = machines.devices();
  for (mesh.tensor = 1; mesh.tensor <= devices; ++mesh.tensor) {
    for (mesh.pipe = 1; mesh.pipe <= devices / mesh.tensor; ++mesh.pipe) {
      mesh.data = devices / mesh.tensor / mesh.pipe;
      if (devices % (mesh.tensor * mesh.pipe) == 0 && objection(mesh, machines).empty())
        valid.push_back(mesh);
    }
  }
  return valid;
}

void Choices::check(const Mesh& mesh, const Machines& machines) const {
  const std::string reason = objection(mesh, machines);
  if (reason.empty()) return;
  std::vector<Mesh> nearest = meshes(mesh, machines);
  std::ranges::stable_sort(nearest, {}, [&](const Mesh& other) { return distance(mesh, other); });
  nearest.resize(std::min(nearest.size(), kSuggestions));
  fail("the mesh {} will not do: {}. The nearest that fit {} device(s): {}.", mesh.sizes(), reason,
       machines.devices(), join(nearest, [](const Mesh& other) { return other.sizes(); }, " or "));
}

}  // namespace shoal::detail::spmd
