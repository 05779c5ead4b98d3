// The settings of a Trainer's mesh, as users write them.

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <utility>

#include "base/fail.h"
#include "shoal/mesh.h"

namespace shoal {
namespace {

constexpr std::array<std::pair<std::string_view, int Mesh::*>, 3> kAxes{
    {{"data", &Mesh::data}, {"tensor", &Mesh::tensor}, {"pipe", &Mesh::pipe}}};
/// Keeps the product of three sizes, and the number of a rank, in range.
constexpr std::int64_t kMostDevices = 1 << 20;

std::string_view trimmed(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

bool matches_pattern(std::string_view pattern, std::string_view path) {
  const std::size_t pattern_dot = pattern.find('.');
  const std::size_t path_dot = path.find('.');
  const std::string_view name = pattern.substr(0, pattern_dot);
  if (name != "*" && name != path.substr(0, path_dot)) return false;
  if (pattern_dot == std::string_view::npos || path_dot == std::string_view::npos)
    return pattern_dot == path_dot;
  return matches_pattern(pattern.substr(pattern_dot + 1), path.substr(path_dot + 1));
}

}  // namespace

bool TensorSplits::Rule::matches(std::string_view array) const { return matches_pattern(path, array); }

TensorSplits& TensorSplits::add(Rule rule) {
  if (rule.groups < 1 || rule.heads < 0) {
    detail::fail("TensorSplits: \"{}\" has {} groups of {} heads. Use at least 1 group, and 0 heads or more.",
                 rule.path, rule.groups, rule.heads);
  }
  rules_.push_back(std::move(rule));
  return *this;
}

TensorSplits& TensorSplits::columns(const std::string& layer) {
  return add({layer + ".weight", -1})
      .add({.path = layer + ".bias", .optional = true})
      .add({.path = layer + ".lora.b", .axis = -1, .optional = true});
}

TensorSplits& TensorSplits::rows(const std::string& layer) {
  return add({layer + ".weight"}).add({.path = layer + ".lora.a", .optional = true});
}

TensorSplits& TensorSplits::heads(const std::string& layer, std::int64_t count) {
  // The queries, the keys and the values.
  constexpr std::int64_t kGroups = 3;
  return add({layer + ".qkv.weight", 1, kGroups, count})
      .add({layer + ".qkv.bias", 0, kGroups, count, /*optional=*/true})
      .add({layer + ".qkv.lora.b", 1, kGroups, count, /*optional=*/true})
      .add({layer + ".output.weight", 0, 1, count})
      .add({layer + ".output.lora.a", 0, 1, count, /*optional=*/true});
}

TensorSplits& TensorSplits::vocabulary(const std::string& layer) { return add({layer + ".table"}); }

const EnumNames& names_of(Zero /*any*/) {
  static const EnumNames kNames{"zero", {"none", "optimizer", "parameters"}};
  return kNames;
}

const EnumNames& names_of(PipelineSchedule /*any*/) {
  static const EnumNames kNames{"schedule", {"1f1b", "gpipe"}};
  return kNames;
}

void Mesh::parse_sizes(std::string_view text) {
  Mesh parsed{.data = 1};
  std::set<std::string_view> seen;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::string_view entry = text.substr(begin, text.find(',', begin) - begin);
    begin += entry.size() + 1;
    const std::size_t equals = std::min(entry.find('='), entry.size());
    const std::string_view name = trimmed(entry.substr(0, equals));
    const std::string_view digits = trimmed(entry.substr(std::min(equals + 1, entry.size())));
    const auto* axis = std::ranges::find(kAxes, name, [](const auto& known) { return known.first; });
    int size = 0;
    if (axis == kAxes.end() || std::from_chars(digits.begin(), digits.end(), size).ptr != digits.end() ||
        size < 1 || size > kMostDevices || !seen.insert(name).second) {
      detail::fail(
          "the mesh \"{}\" cannot be read at \"{}\". Give each axis once, with a size of 1 or more, as in "
          "data=2,tensor=2,pipe=2.",
          text, entry);
    }
    parsed.*axis->second = size;
  }
  if (std::int64_t{parsed.data} * parsed.tensor * parsed.pipe > kMostDevices)
    detail::fail("the mesh \"{}\" has more than {} devices. Make it smaller.", text, kMostDevices);
  for (const auto& [name, size] : kAxes) this->*size = parsed.*size;
}

std::string Mesh::sizes() const {
  std::string text;
  for (const auto& [name, size] : kAxes) {
    if (this->*size > 1) text += fmt::format("{}{}={}", text.empty() ? "" : ",", name, this->*size);
  }
  return text.empty() ? "data=1" : text;
}

}  // namespace shoal
