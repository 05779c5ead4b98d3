#include "shoal/tree.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/storage.h"

namespace shoal::detail {

std::string_view pop_field_name(std::string_view& names) {
  // Every call of a compiled function comes here, and `find_first_of` would call memchr for each character.
  const auto separates = [](char c) { return c == ',' || c == ' '; };
  names.remove_prefix(std::ranges::find_if_not(names, separates) - names.begin());
  const std::string_view name(names.begin(), std::ranges::find_if(names, separates));
  names.remove_prefix(name.size());
  return name;
}

// The length keeps a string's content from passing for structure.
void StructureVisitor::static_value(const std::string& value) {
  structure += fmt::format("{}\"{}\"", value.size(), value);
}

void StructureVisitor::static_float(double value) { structure += fmt::format("{}", value); }

void PathVisitor::enter(std::string_view name) {
  if (!lengths.empty()) path += '.';
  lengths.push_back(path.size());
  path += name;
}

void PathVisitor::leave() {
  const std::size_t length = lengths.back();
  lengths.pop_back();
  path.resize(lengths.empty() ? length : length - 1);
}

void check_leaf_count(std::size_t expected, std::size_t given) {
  if (expected != given)
    fail("tree_unflatten: the tree has {} leaves, but {} were given. Give one array per leaf.", expected,
         given);
}

void check_same_structure(std::string_view caller, const std::string& expected, const std::string& given) {
  if (expected == given) return;
  constexpr std::size_t kContext = 60;
  const auto position =
      static_cast<std::size_t>(std::ranges::mismatch(expected, given).in1 - expected.begin());
  const std::size_t start = position - std::min(position, kContext);
  fail(
      "{}: the trees differ in structure: one has {} where the other has {} (* is an array, - is absent). "
      "Build them with the same fields, lengths and static values.",
      caller, expected.substr(start, 2 * kContext), given.substr(start, 2 * kContext));
}

Arrays select_named(const std::vector<std::string>& paths, const Arrays& expected, const NamedArrays& named) {
  Arrays leaves;
  for (const std::string& path : paths) {
    const Type& wanted = type_of(expected[leaves.size()]);
    const auto found = named.find(path);
    if (found == named.end())
      fail("there is no array \"{}\", which should be {}. Check that the model is the same.", path,
           to_string(wanted));
    if (!type_of(found->second).matches(wanted)) {
      fail("the array \"{}\" is {}, but should be {}. Check that the model's sizes are the same.", path,
           to_string(type_of(found->second)), to_string(wanted));
    }
    leaves.push_back(found->second);
  }
  for (const auto& [path, leaf] : named) {
    if (std::ranges::find(paths, path) == paths.end()) {
      fail("the array \"{}\" has no place in the tree. Check that the model is the same.", path);
    }
  }
  return leaves;
}

}  // namespace shoal::detail
