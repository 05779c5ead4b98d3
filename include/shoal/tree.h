#pragma once

// A tree is an Array, or a vector, array, pair, tuple, optional, variant or string-keyed map of trees, or a
// struct that lists its fields with SHOAL_FIELDS. Numbers, enums and strings in a tree are static: they are
// no leaves, and a compiled function is specialised for their values.

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/array.h"

/// Makes a struct a tree. List every field that a transformed function reads.
#define SHOAL_FIELDS(...)                                                   \
  auto shoal_fields() { return std::tie(__VA_ARGS__); }                     \
  [[nodiscard]] auto shoal_fields() const { return std::tie(__VA_ARGS__); } \
  static constexpr std::string_view shoal_field_names() { return #__VA_ARGS__; }

namespace shoal {

/// Leaves by path, such as "blocks.0.weight". It is a tree itself.
using NamedArrays = std::map<std::string, Array>;

namespace detail {

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
concept StaticValue = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, std::string>;

/// Removes the first name from a comma-separated list.
std::string_view pop_field_name(std::string_view& names);

/// What `walk` reports; visitors hide the members they care about. A key is a name or an index. A visitor
/// with a `node` that takes a struct of SHOAL_FIELDS also gets each such struct, before its fields.
struct TreeVisitor {
  void enter(const auto& /*key*/) {}
  void leave() {}
  void absent() {}
  void static_value(const auto& /*value*/) {}
};

template <class Tree, class Visitor>
void walk(Tree& tree, Visitor& visitor) {
  using T = std::remove_const_t<Tree>;
  [[maybe_unused]] const auto child = [&](const auto& key, auto& subtree) {
    visitor.enter(key);
    walk(subtree, visitor);
    visitor.leave();
  };
  if constexpr (std::is_same_v<T, Array>) {
    tree.defined() ? visitor.leaf(tree) : visitor.absent();
  } else if constexpr (StaticValue<T>) {
    visitor.static_value(tree);
  } else if constexpr (requires { T::shoal_field_names(); }) {
    if constexpr (requires { visitor.node(tree); }) visitor.node(tree);
    std::string_view names = T::shoal_field_names();
    std::apply([&](auto&... fields) { (child(pop_field_name(names), fields), ...); }, tree.shoal_fields());
  } else if constexpr (kIs<T, std::optional>) {
    tree ? walk(*tree, visitor) : visitor.absent();
  } else if constexpr (kIs<T, std::variant>) {
    visitor.static_value(tree.index());
    std::visit([&](auto& alternative) { walk(alternative, visitor); }, tree);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& [name, subtree] : tree) child(std::string_view(name), subtree);
  } else if constexpr (kIs<T, std::vector>) {
    for (std::size_t i = 0; i < tree.size(); ++i) child(i, tree[i]);
  } else {
    static_assert(requires { std::tuple_size<T>::value; }, "this type is not a tree: add SHOAL_FIELDS to it");
    std::size_t index = 0;
    std::apply([&](auto&... elements) { (child(index++, elements), ...); }, tree);
  }
}

template <class Tree, class Function>
void for_each_leaf(Tree& tree, Function function) {
  struct Visitor : TreeVisitor {
    Function& leaf;
  } visitor{{}, function};
  walk(tree, visitor);
}

/// Collects the leaves and a text that is equal for trees of equal structure and static values.
struct StructureVisitor {
  void enter(std::string_view name) { structure.append(name).push_back('('); }
  void enter(std::size_t /*index*/) { structure.push_back('('); }
  void leave() { structure.push_back(')'); }
  void absent() { structure.push_back('-'); }
  void leaf(const Array& leaf) {
    structure.push_back('*');
    leaves.push_back(leaf);
  }
  void static_value(const std::string& value);
  void static_float(double value);
  template <class T>
  void static_value(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      static_float(static_cast<double>(value));
    } else {
      structure += std::to_string(static_cast<std::int64_t>(value));
    }
  }

  Arrays leaves;
  std::string structure;
};

struct PathVisitor : TreeVisitor {
  void enter(std::string_view name);
  void enter(std::size_t index) { enter(std::to_string(index)); }
  void leave();
  void leaf(const Array& /*leaf*/) { paths.push_back(path); }

  std::vector<std::string> paths;
  std::string path;
  std::vector<std::size_t> lengths;
};

template <class Tree>
StructureVisitor describe(const Tree& tree) {
  StructureVisitor visitor;
  walk(tree, visitor);
  return visitor;
}

void check_leaf_count(std::size_t expected, std::size_t given);
void check_same_structure(std::string_view caller, const std::string& expected, const std::string& given);
Arrays select_named(const std::vector<std::string>& paths, const Arrays& expected, const NamedArrays& named);

/// The leaves of `tree`, which must be built like the tree that `structure` describes.
template <class Tree>
Arrays leaves_like(std::string_view caller, const std::string& structure, const Tree& tree) {
  StructureVisitor described = describe(tree);
  check_same_structure(caller, structure, described.structure);
  return std::move(described.leaves);
}

}  // namespace detail

template <class Tree>
Arrays tree_leaves(const Tree& tree) {
  Arrays leaves;
  detail::for_each_leaf(tree, [&](const Array& leaf) { leaves.push_back(leaf); });
  return leaves;
}

/// The path of each leaf, in the order of `tree_leaves`. Paths are the keys of checkpoints.
template <class Tree>
std::vector<std::string> tree_paths(const Tree& tree) {
  detail::PathVisitor visitor;
  detail::walk(tree, visitor);
  return std::move(visitor.paths);
}

/// `like` with its leaves replaced, in order.
template <class Tree>
Tree tree_unflatten(Tree like, Arrays leaves) {
  std::size_t count = 0;
  detail::for_each_leaf(like, [&](Array& leaf) {
    if (count < leaves.size()) leaf = std::move(leaves[count]);
    ++count;
  });
  detail::check_leaf_count(count, leaves.size());
  return like;
}

/// Applies `function` to the matching leaves of trees of one structure.
template <class Function, class Tree, class... Others>
Tree tree_map(Function&& function, const Tree& tree, const Others&... others) {
  detail::StructureVisitor first = detail::describe(tree);
  const std::array<Arrays, sizeof...(Others)> rest{
      detail::leaves_like("tree_map", first.structure, others)...};
  for (std::size_t i = 0; i < first.leaves.size(); ++i) {
    first.leaves[i] = std::apply(
        [&](const auto&... leaves) { return Array(function(first.leaves[i], leaves[i]...)); }, rest);
  }
  return tree_unflatten(tree, std::move(first.leaves));
}

template <class Tree>
NamedArrays tree_to_named(const Tree& tree) {
  NamedArrays named;
  const Arrays leaves = tree_leaves(tree);
  const std::vector<std::string> paths = tree_paths(tree);
  for (std::size_t i = 0; i < leaves.size(); ++i) named.emplace(paths[i], leaves[i]);
  return named;
}

/// `like` with each leaf taken from `named` by its path. A missing, extra or misshapen entry throws by name.
template <class Tree>
Tree tree_from_named(const Tree& like, const NamedArrays& named) {
  return tree_unflatten(like, detail::select_named(tree_paths(like), tree_leaves(like), named));
}

}  // namespace shoal
