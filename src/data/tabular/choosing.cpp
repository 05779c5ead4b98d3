// What each column is, by the rules that docs/tables.md lists.

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "data/tabular/fitting.h"
#include "io/csv.h"

namespace shoal::detail {
namespace {

using data::TableOptions;
using data::Task;
using Kind = ColumnPlan::Kind;

/// Up to this many distinct values are plainly a set of choices.
constexpr std::int64_t kFewValues = 20;
constexpr std::int64_t kWordsOfProse = 4;

/// A kind, or else the reason to leave the column out.
struct Choice {
  std::optional<Kind> kind{};
  std::string reason{};
};

/// Such as 0, 1, 2 and 3+, where the odd one comes too often to be a slip.
bool is_scale_with_words(const ColumnSurvey& column) {
  return column.values.distinct() + column.texts.distinct() <= kFewValues &&
         column.texts.cells >= 3 * column.texts.distinct() && column.texts.cells * 50 > column.filled;
}

bool is_numeric(const ColumnSurvey& column) {
  return column.is_mostly(column.numbers) && !is_scale_with_words(column);
}

bool are_mostly_distinct(const DistinctCounter& variety) {
  return variety.share() > 0.5 && variety.distinct() > kFewValues;
}

Choice choose(const ColumnSurvey& column, const std::string& name) {
  if (column.filled == column.placeholders) return {{}, "empty"};
  // Beside the season 2012-13, 2011-12 is no month, and beside 45:10, 12:30 is no time of day.
  if (column.is_mostly(column.dates) && (column.months < column.dates.readable() || column.lookalikes == 0))
    return {Kind::date};
  if (column.is_mostly(column.clocks) && column.lookalikes == 0) return {Kind::clock};
  if (is_numeric(column)) {
    if (!column.all_whole) return {Kind::number};
    if (has_word_id(name))
      return column.values.share() > 0.9 ? Choice{{}, "an identifier"} : Choice{Kind::category};
    if (column.numbers_rows && column.filled > kFewValues) return {{}, "it numbers the rows"};
    if (column.compact_dates == column.numbers.readable()) return {Kind::date};
    // Such as postal codes.
    return {column.zero_padded && column.values.distinct() <= kFewValues ? Kind::category : Kind::number};
  }
  const std::int64_t texts = column.filled - column.placeholders - column.numbers.readable() -
                             column.dates.readable() - column.clocks.readable();
  if (texts > 0 && column.words >= kWordsOfProse * texts && column.texts.share() > 0.1 &&
      column.texts.distinct() >= 5)
    return {{}, "free text"};
  if (column.numbers.readable() > texts && column.values.distinct() > kFewValues)
    return {{}, fmt::format("numbers mixed with text such as {}", column.first_text)};
  if (column.with_units * 2 > column.filled && column.texts.distinct() > kFewValues)
    return {{}, fmt::format("numbers with units such as {}: remove the units to use it", column.first_text)};
  if (are_mostly_distinct(column.texts) || (column.texts.share() == 1 && column.texts.distinct() >= 8))
    return {{}, fmt::format("an identifier: values such as {} hardly repeat", column.first_text)};
  return {Kind::category};
}

Kind choose_target(const ColumnSurvey& column, const std::string& name, const TableFiles& table, Task task) {
  const auto refuse = [&](std::string_view why) {
    fail("{}: the target {} {}", table.name(), quote(name), why);
  };
  if (column.filled == 0) refuse("is empty in every row. Choose another column.");
  if (task != Task::automatic) return task == Task::regression ? Kind::number : Kind::category;
  if (column.is_mostly(column.dates))
    refuse(
        "holds dates. Predict a number, such as the days between two of them, or pass --task "
        "classification.");
  if (column.is_mostly(column.clocks))
    refuse("holds times of day. Predict a number, such as minutes, or pass --task classification.");
  if (is_numeric(column)) {
    const std::int64_t distinct = column.values.distinct();
    const bool codes = column.all_whole && distinct <= kFewValues && 2 * distinct <= column.filled;
    return codes || distinct <= 2 ? Kind::category : Kind::number;
  }
  if (are_mostly_distinct(column.texts)) {
    refuse(fmt::format(
        "has another value in most rows, and {} is not a number. Write plain numbers, or pass --task "
        "classification.",
        column.first_text));
  }
  return Kind::category;
}

/// The kinds that the options set, by column. No kind means that it is left out.
std::map<std::size_t, Choice> forced_choices(const TableFiles& table, const TableOptions& options) {
  std::map<std::size_t, Choice> forced{{table.require(options.target, "--target"), {{}, "--target"}}};
  const auto force = [&](const std::vector<std::string>& names, std::optional<Kind> kind, const char* flag) {
    for (const std::string& name : names) {
      const auto [entry, added] = forced.emplace(table.require(name, flag), Choice{kind, flag});
      if (!added && entry->second.reason != flag)
        fail("the column {} is given to both {} and {}. Keep one.", quote(name), entry->second.reason, flag);
    }
  };
  if (!options.id.empty()) force({options.id}, std::nullopt, "--id");
  force(options.ignore, std::nullopt, "--ignore");
  force(options.numeric, Kind::number, "--numeric");
  force(options.categorical, Kind::category, "--categorical");
  return forced;
}

}  // namespace

std::string list_some(const std::vector<std::string>& names) {
  constexpr std::size_t kListed = 20;
  const std::string text = join(std::span(names).first(std::min(names.size(), kListed)), std::identity());
  return names.size() <= kListed ? text : fmt::format("{} and {} more", text, names.size() - kListed);
}

std::vector<std::size_t> candidate_columns(const TableFiles& table, const TableOptions& options) {
  const std::map<std::size_t, Choice> forced = forced_choices(table, options);
  std::vector<std::size_t> candidates;
  for (std::size_t column = 0; column < table.columns().size(); ++column) {
    const auto found = forced.find(column);
    if (found == forced.end() || found->second.kind || found->second.reason == "--target")
      candidates.push_back(column);
  }
  return candidates;
}

TablePlan choose_columns(const TableFiles& table, const Survey& survey, const TableOptions& options,
                         std::vector<std::string>& notes) {
  if (survey.rows() == 0) fail("{} has a header but no rows. Pass a table with data.", table.name());
  const std::map<std::size_t, Choice> forced = forced_choices(table, options);
  const std::size_t target = table.require(options.target, "--target");
  const auto plan_of = [&](std::size_t column, Kind kind) {
    return ColumnPlan{.name = table.key(column), .kind = kind, .has_twin = table.has_twin(column)};
  };
  TablePlan plan{
      .columns = {},
      .target = plan_of(target, choose_target(survey[target], table.columns()[target], table, options.task)),
      .id = options.id.empty() ? "" : table.key(table.require(options.id, "--id")),
      .encoding = options.format.encoding,
      .numbered_columns = options.format.no_header ? std::ssize(table.columns()) : 0};
  std::vector<std::string> left_out;
  for (std::size_t column = 0; column < table.columns().size(); ++column) {
    if (column == target) continue;
    const Choice choice =
        forced.contains(column) ? forced.at(column) : choose(survey[column], table.columns()[column]);
    if (choice.kind) plan.columns.push_back(plan_of(column, *choice.kind));
    if (!choice.kind)
      left_out.push_back(fmt::format("{} ({})", quote(table.columns()[column]), choice.reason));
  }
  if (plan.columns.empty()) {
    fail("{}: no column is left to learn from{}. Add one, or name one with --numeric or --categorical.",
         table.name(), left_out.empty() ? "" : ": " + list_some(left_out));
  }
  if (!left_out.empty()) notes.push_back(fmt::format("Left out: {}.", list_some(left_out)));
  std::ranges::sort(plan.columns, {}, &ColumnPlan::name);
  return plan;
}

}  // namespace shoal::detail
