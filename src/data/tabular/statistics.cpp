// What the training rows say about each column.

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "base/fail.h"
#include "data/tabular/fitting.h"
#include "data/tabular/moments.h"
#include "data/tabular/row_coder.h"
#include "io/csv.h"
#include "io/limits.h"
#include "shoal/detail/wording.h"

namespace shoal::detail {
namespace {

using Kind = ColumnPlan::Kind;
using Counts = std::map<std::string, std::int64_t, std::less<>>;

/// Up to this many get a feature each.
constexpr std::size_t kMaxCategories = 256;
/// Past either, a column forgets the rarer half of its values, which bounds the memory.
constexpr std::size_t kCountedValues = 2 * data::kMaxEmbeddedCategories;
constexpr std::size_t kCountedBytes = std::size_t{16} << 20;
/// In powers of two: see RobustMoments. A feature's wild value is only pulled in, while a target's stops the
/// run.
constexpr int kGapOfFeature = 3;
constexpr int kGapOfTarget = 6;

/// Up to `most` of them.
std::vector<std::string> commonest(const Counts& values, std::size_t most) {
  std::vector<const Counts::value_type*> entries;
  for (const auto& entry : values) entries.push_back(&entry);
  std::ranges::sort(entries, {}, [](const auto* entry) {
    return std::pair(-entry->second, std::string_view(entry->first));
  });
  std::vector<std::string> names;
  for (const auto* entry : std::span(entries).first(std::min(entries.size(), most)))
    names.push_back(entry->first);
  return names;
}

struct Tally {
  void add_number(double value) {
    plain.add(value);
    robust.add(value);
    constexpr double kDay = 86400;
    within_days = within_days || std::fmod(value, kDay) != 0;
  }

  void add_value(std::string_view value, std::int64_t count) {
    if (const auto found = values.find(value); found != values.end()) {
      found->second += count;
      return;
    }
    if (values.size() >= kCountedValues || bytes >= kCountedBytes) forget_rarer_half();
    values.emplace(value, count);
    bytes += value.size();
  }

  void forget_rarer_half() {
    Counts kept;
    bytes = 0;
    for (const std::string& name : commonest(values, values.size() / 2)) {
      kept.insert(values.extract(name));
      bytes += name.size();
    }
    values = std::move(kept);
  }

  std::int64_t missing = 0;
  Moments plain;
  RobustMoments robust;
  bool within_days = false;
  Counts values;
  std::size_t bytes = 0;
};

/// Adds 1.0 to 1, which is how programs write one number. All other spellings stay apart, as CO must from Co,
/// and version 1.10 from 1.1. `notes` gets those that look alike.
Counts merge_whole_numbers(const Counts& values, std::string_view column, std::vector<std::string>& notes) {
  Counts merged;
  for (const auto& [name, count] : values) {
    const std::string whole =
        name.substr(0, name.size() - (name.ends_with(".0") && parse_number(name, '.') ? 2 : 0));
    merged[values.contains(whole) ? whole : name] += count;
  }
  std::map<std::string, std::string_view> first_spelling;
  std::vector<std::string> twins;
  for (const auto& [name, count] : merged) {
    if (const auto [first, is_new] = first_spelling.emplace(Categories::key_of(name, '.'), name); !is_new)
      twins.push_back(fmt::format("{} apart from {}", quote(name), quote(first->second)));
  }
  if (!twins.empty()) {
    notes.push_back(fmt::format("Warning: column {} keeps {}. If they mean the same, spell them alike.",
                                quote(column), list_some(twins)));
  }
  return merged;
}

/// The commonest, numbers by their value and then words by their letters.
Categories pick_categories(const Counts& values, std::size_t most) {
  std::vector<std::tuple<double, std::string, std::string>> sorted;
  for (const std::string& name : commonest(values, most))
    sorted.emplace_back(parse_number(name, '.').value_or(INFINITY), fold_text(name), name);
  std::ranges::sort(sorted);
  std::vector<std::string> names;
  for (auto& [number, folded, name] : sorted) names.push_back(std::move(name));
  return Categories(std::move(names));
}

/// Returns whether the column tells rows apart at all.
bool settle(ColumnPlan& column, const Tally& tally, const Moments& moments, std::size_t most_categories) {
  column.flags_missing = tally.missing > 0;
  column.has_time = column.kind == Kind::date && tally.within_days;
  if (column.kind == Kind::category) {
    column.categories = pick_categories(tally.values, most_categories);
    return column.is_embedded || column.width() > 1;
  }
  column.mean = moments.mean;
  column.deviation = moments.deviation() > 0 ? moments.deviation() : 1;
  return moments.deviation() > 0 || (moments.count > 0 && tally.missing > 0);
}

bool settle_feature(ColumnPlan& column, const Tally& tally, bool embeds) {
  const Moments usual = tally.robust.split(kGapOfFeature).usual;
  if (usual.count > 0) {
    column.lowest = usual.lowest;
    column.highest = usual.highest;
  }
  column.is_embedded = embeds && tally.values.size() > kMaxCategories;
  return settle(column, tally, usual, column.is_embedded ? data::kMaxEmbeddedCategories : kMaxCategories);
}

/// Under a squared error, one such value would outweigh all other rows.
void refuse_wild_target(const Tally& tally, const std::string& name, const TableFiles& table) {
  const auto [usual, wild] = tally.robust.split(kGapOfTarget);
  if (wild.count == 0) return;
  fail(
      "{}: the target {} has the value {}, while nearly all others lie from {} to {}. If it marks a missing "
      "value, "
      "name it with --missing. To learn it as it is, pass --task regression.",
      table.name(), quote(name), wild.highest > usual.highest ? wild.highest : wild.lowest, usual.lowest,
      usual.highest);
}

void weigh_classes(TablePlan& plan, const Counts& rows, const data::TableOptions& options) {
  const std::vector<std::string>& labels = plan.target.categories.names();
  std::vector<double> counts;
  for (const std::string& label : labels) counts.push_back(static_cast<double>(rows.at(label)));
  plan.commonest_class = std::ranges::max_element(counts) - counts.begin();
  if (!options.balance_classes && options.class_weights.empty()) return;
  for (const double count : counts)
    plan.class_weights.push_back(options.balance_classes ? 1 / std::max(count, 1.0) : 1);
  for (const auto& [label, weight] : options.class_weights) {
    const std::optional<std::size_t> index = plan.target.categories.find(label, '.');
    if (!index)
      fail("--class-weights: there is no class {}. Choose from {}.", quote(label), list_some(labels));
    if (!(weight > 0 && weight < 1e30))
      fail("--class-weights: {} has the weight {}. Make it positive.", quote(label), weight);
    plan.class_weights[*index] *= weight;
  }
  const double mean = std::inner_product(counts.begin(), counts.end(), plan.class_weights.begin(), 0.0) /
                      std::accumulate(counts.begin(), counts.end(), 0.0);
  for (double& weight : plan.class_weights) weight /= mean;
}

std::string settle_target(TablePlan& plan, const Tally& tally, const std::string& name,
                          const TableFiles& table, const data::TableOptions& options) {
  if (std::ssize(tally.values) > data::kMaxClasses) {
    fail("{}: the target {} has more than the limit of {} classes. Group them, or pass --task regression.",
         table.name(), quote(name), data::kMaxClasses);
  }
  if (options.task == data::Task::automatic) refuse_wild_target(tally, name, table);
  if (!settle(plan.target, tally, tally.plain, data::kMaxClasses))
    fail("{}: the target {} has one value in all training rows. There is nothing to learn.", table.name(),
         quote(name));
  if (!plan.classifies()) {
    if (options.balance_classes || !options.class_weights.empty())
      fail("--class-weights has no effect on a regression. Leave it out, or pass --task classification.");
    return fmt::format("Regression on {}, whose mean is {:.6g} and standard deviation {:.6g}.", quote(name),
                       plan.target.mean, plan.target.deviation);
  }
  weigh_classes(plan, tally.values, options);
  std::vector<std::string> classes;
  for (const std::string& label : plan.target.categories.names()) {
    const std::string weight =
        plan.class_weights.empty() ? "" : fmt::format(", weight {:.3g}", plan.class_weights[classes.size()]);
    classes.push_back(
        fmt::format("{} ({}{})", quote(label), count_of(tally.values.at(label), "row"), weight));
  }
  std::vector<std::string> lone;
  for (const auto& [label, rows] : tally.values) {
    if (rows <= 1) lone.push_back(quote(label));
  }
  return fmt::format(
      "Classification of {} into {}.{}", quote(name), list_some(classes),
      lone.empty() ? ""
                   : fmt::format(" Warning: too few rows to learn {}; is it mistyped?", list_some(lone)));
}

std::vector<Tally> count_rows(RowCoder& coder, TableFiles& table, const data::Holdout& holdout) {
  std::vector<Tally> tallies(coder.bindings.size());
  std::int64_t rows = 0;
  std::int64_t training_rows = 0;
  table.for_each_row([&](const TableRow& row) {
    if (coder.read(row) != RowCoder::Verdict::good) return;
    const bool trains = !holdout.validates(rows++);
    training_rows += trains ? 1 : 0;
    // Of a row that validates, only its target is taken, and not counted: the model needs an output for a
    // label, and a wild value would spoil the scores.
    for (std::size_t i = trains ? 0 : tallies.size() - 1; i < tallies.size(); ++i) {
      const auto& [plan, place, notation] = coder.bindings[i];
      const std::string_view cell = row.cells[place];
      if (std::isnan(coder.codes[i])) {
        ++tallies[i].missing;
      } else if (plan->kind != Kind::category) {
        trains ? tallies[i].add_number(coder.codes[i]) : tallies[i].robust.add(coder.codes[i]);
      } else {
        tallies[i].add_value(Categories::name_of(cell, notation.decimal_or_point()), trains ? 1 : 0);
      }
    }
  });
  if (training_rows == 0) fail("{}: no row is left to train on. Add rows with a target.", table.name());
  return tallies;
}

}  // namespace

void fit_statistics(TablePlan& plan, TableFiles& table, const Survey& survey,
                    const data::TableOptions& options, std::vector<std::string>& notes) {
  RowCoder coder(plan, table, survey, RowCoder::Purpose::fitting);
  std::vector<Tally> tallies = count_rows(coder, table, options.holdout);
  const auto name_of = [&](std::size_t i) { return table.columns()[coder.bindings[i].place]; };
  for (std::size_t i = 0; i < tallies.size(); ++i) {
    tallies[i].values = merge_whole_numbers(tallies[i].values, name_of(i), notes);
    (i < plan.columns.size() ? plan.columns[i] : plan.target).notation = coder.bindings[i].notation;
  }

  std::vector<std::string> found{
      settle_target(plan, tallies.back(), name_of(plan.columns.size()), table, options)};
  constexpr std::array kTitles{"Numbers",
                               "Categories",
                               "Dates",
                               "Times of day",
                               "Categories with an embedding",
                               "Left out as constant",
                               "Missing values, filled and flagged"};
  // The first titles are those of the kinds.
  constexpr std::size_t kEmbedded = 4;
  constexpr std::size_t kConstant = 5;
  std::array<std::vector<std::string>, kTitles.size()> lists;
  std::vector<ColumnPlan> useful;
  for (std::size_t i = 0; i < plan.columns.size(); ++i) {
    ColumnPlan& column = plan.columns[i];
    if (!settle_feature(column, tallies[i], options.embeds)) {
      lists[kConstant].push_back(quote(name_of(i)));
      continue;
    }
    const std::size_t count = column.categories.names().size();
    lists[column.is_embedded ? kEmbedded : static_cast<std::size_t>(column.kind)].push_back(
        quote(name_of(i)) +
        (count > 0 ? fmt::format(" ({}{})", count < tallies[i].values.size() ? "the commonest " : "", count)
                   : ""));
    if (column.flags_missing)
      lists.back().push_back(fmt::format("{} ({})", quote(name_of(i)), tallies[i].missing));
    useful.push_back(std::move(column));
  }
  if (useful.empty())
    fail("{}: no column is left to learn from: {} never change. Add one that does.", table.name(),
         list_some(lists[kConstant]));
  std::ranges::stable_sort(useful, {}, &ColumnPlan::is_embedded);
  plan.columns = std::move(useful);
  for (std::size_t i = 0; i < lists.size(); ++i) {
    if (!lists[i].empty()) found.push_back(fmt::format("{}: {}.", kTitles[i], list_some(lists[i])));
  }
  notes.insert(notes.begin(), found.begin(), found.end());
}

}  // namespace shoal::detail
