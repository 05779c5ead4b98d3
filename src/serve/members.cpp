#include "serve/members.h"

#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "base/fail.h"
#include "base/text.h"
#include "data/tabular/plan.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal {
namespace detail {
namespace {

using serve::Member;
using serve::Signature;

constexpr double kTieBreak = 1e-3;
constexpr std::size_t kMostListed = 12;

std::string listed(const std::vector<std::string>& names) {
  const auto shown = std::span(names).first(std::min(names.size(), kMostListed));
  return fmt::format(
      "\"{}\"{}", fmt::join(shown, "\", \""),
      shown.size() < names.size() ? fmt::format(" and {} more", names.size() - shown.size()) : "");
}

std::string describe_inputs(const Signature& signature) {
  if (signature.table) return "the rows of a table";
  if (signature.fit != data::ImageFit())
    return fmt::format("images {} cropped to {} whose white is {}", to_string(signature.shape),
                       signature.fit.crop, signature.white_level);
  if (signature.white_level != data::kWhiteOf16Bits)
    return fmt::format("images {} whose white is {}", to_string(signature.shape), signature.white_level);
  if (signature.inputs.empty())
    return fmt::format("{}{}", name_of(signature.dtype), to_string(signature.shape));
  return join(signature.inputs, [](const serve::NamedInput& input) {
    return fmt::format("{} {}{}", input.name, name_of(input.dtype), to_string(input.shape));
  });
}

std::string answer_of(const Signature& signature) {
  const std::string column =
      signature.table ? fmt::format(" of \"{}\"", signature.table->plan().target.name) : "";
  if (signature.output_shape != Shape{1}) return "values of the shape " + to_string(signature.output_shape);
  return signature.labels.empty() ? "the value" + column : "the labels " + listed(signature.labels) + column;
}

void check_columns(const Member& reader, const Member& other) {
  const std::vector<std::string> read = reader.signature.table.value().columns();
  std::vector<std::string> unread;
  std::ranges::set_difference(read, other.signature.table.value().columns(), std::back_inserter(unread));
  if (unread.empty()) return;
  fail("{} reads the columns {}, but {} does not. Leave one of the two out.", reader.name, listed(unread),
       other.name);
}

void check_agrees(const Member& member, const Member& first) {
  const Signature& own = member.signature;
  const Signature& wanted = first.signature;
  if (describe_inputs(own) != describe_inputs(wanted))
    fail("{} takes {}, but {} takes {}. Leave one of the two out.", member.name, describe_inputs(own),
         first.name, describe_inputs(wanted));
  if (own.labels != wanted.labels || answer_of(own) != answer_of(wanted))
    fail("{} answers {}, but {} answers {}. Leave one of the two out.", member.name, answer_of(own),
         first.name, answer_of(wanted));
  if (!own.table) return;
  check_columns(member, first);
  check_columns(first, member);
}

/// The members' distinct preparations, side by side.
struct FeatureLayout {
  std::vector<data::Preparation> parts;
  /// Where each member's features begin.
  std::vector<std::int64_t> starts;
};

FeatureLayout lay_out_features(const std::vector<Member>& members) {
  FeatureLayout layout;
  std::map<std::string, std::int64_t> known;
  std::int64_t width = 0;
  for (const Member& member : members) {
    const data::Preparation& table = member.signature.table.value();
    const auto [entry, is_new] = known.emplace(table.to_json(), width);
    layout.starts.push_back(entry->second);
    if (!is_new) continue;
    layout.parts.push_back(table);
    width += table.feature_count();
  }
  return layout;
}

Array in_units_of(const data::Preparation& wanted, const data::Preparation& own, const Array& values) {
  const ColumnPlan& to = wanted.plan().target;
  const ColumnPlan& from = own.plan().target;
  return values * (from.deviation / to.deviation) + (from.mean - to.mean) / to.deviation;
}

}  // namespace

std::vector<Member> align(const std::vector<Member>& members) {
  const Signature joint = serve::joint_signature(members);
  const std::vector<std::int64_t> starts =
      joint.table ? lay_out_features(members).starts : std::vector<std::int64_t>(members.size());
  std::vector<Member> aligned = members;
  for (std::size_t i = 0; i < members.size(); ++i) {
    aligned[i].signature = joint;
    aligned[i].forward = [joint, start = starts[i], name = members[i].name, own = members[i].signature,
                          forward = members[i].forward](const Arrays& weights, const Array& inputs) {
      const Array outputs =
          astype(forward(weights, own.shape == joint.shape
                                      ? inputs
                                      : slice_in_dim(inputs, start, start + own.shape.at(0), 1)),
                 DType::f32);
      if (const Shape wanted{inputs.shape(0), own.outputs()}; outputs.shape() != wanted) {
        fail("{} gives {} where its signature means {}. Give it one label for each output.", name,
             to_string(outputs.shape()), to_string(wanted));
      }
      if (!own.labels.empty()) return softmax(outputs);
      return own.table && joint.table ? in_units_of(*joint.table, *own.table, outputs) : outputs;
    };
  }
  return aligned;
}

Array combine(const Arrays& outputs, serve::Combine how) {
  Arrays given = outputs;
  std::erase_if(given, [](const Array& output) { return !output.defined(); });
  if (given.size() == 1 && how == serve::Combine::mean) return given.front();
  const Array all = stack(given);
  Array average = mean(all, {0});
  if (how == serve::Combine::mean) return average;
  const Array votes = sum(one_hot(argmax(all), all.shape(-1)), {0});
  return (votes + kTieBreak * average) / (static_cast<double>(given.size()) + kTieBreak);
}

}  // namespace detail

serve::Signature serve::joint_signature(const std::vector<Member>& members) {
  if (members.empty()) detail::fail("the ensemble has no members. Give it one or more.");
  for (const Member& member : members) detail::check_agrees(member, members.front());
  Signature joint = members.front().signature;
  if (!joint.table) return joint;
  joint.table = data::Preparation::join(detail::lay_out_features(members).parts);
  joint.shape = {joint.table->feature_count()};
  return joint;
}

}  // namespace shoal
