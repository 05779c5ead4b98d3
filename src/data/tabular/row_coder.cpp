#include "data/tabular/row_coder.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/fail.h"
#include "io/csv.h"
#include "shoal/detail/wording.h"

namespace shoal::detail {

using Kind = ColumnPlan::Kind;

std::vector<std::size_t> RowCoder::places_of(const TablePlan& plan, const TableFiles& table,
                                             bool with_target) {
  std::vector<std::size_t> places;
  for (const ColumnPlan& column : plan.columns) places.push_back(table.require(column.name, "the model"));
  if (with_target) places.push_back(table.require(plan.target.name, "the target"));
  std::map<std::size_t, std::string_view> readers;
  for (std::size_t i = 0; i < places.size(); ++i) {
    const ColumnPlan& column = i < plan.columns.size() ? plan.columns[i] : plan.target;
    const std::string& name = table.columns()[places[i]];
    if (readers.emplace(places[i], column.name).first->second != column.name)
      fail("{}: the column {} matches two of the model's. Give each its own.", table.name(), quote(name));
    if (column.has_twin && name != column.name) {
      fail("{}: there is no column {}. The model's table had two names like {}, so write it exactly.",
           table.name(), quote(column.name), quote(name));
    }
    if (!column.has_twin && table.has_twin(places[i]))
      fail("{}: two columns match the model's {}. Rename the other.", table.name(), quote(column.name));
  }
  return places;
}

RowCoder::RowCoder(const TablePlan& plan, const TableFiles& table, const Survey& survey, Purpose purpose)
    : table_(table), purpose_(purpose) {
  for (const std::size_t place : places_of(plan, table, purpose != Purpose::predicting)) {
    const ColumnPlan& column =
        bindings.size() < plan.columns.size() ? plan.columns[bindings.size()] : plan.target;
    bindings.push_back(
        {&column, place,
         survey.notation_of(place, column.kind, purpose == Purpose::fitting ? nullptr : &column)});
    if (&column == &plan.target)
      has_labels_of_words_ = plan.classifies() && !survey[place].is_mostly(survey[place].numbers);
  }
  codes.resize(bindings.size());
}

RowCoder::Verdict RowCoder::reject(const TableRow& row, std::string_view problem) {
  // The word in a row of sums may stand in any column.
  if (table_.is_sum(row)) return Verdict::bad;
  std::string message = table_.reject(row, problem);
  if (bad_++ == 0) first_bad_ = std::move(message);
  return Verdict::bad;
}

void RowCoder::check_missing_label(const TableRow& row) const {
  const auto& [plan, place, notation] = bindings.back();
  const std::string_view cell = row.cells[place];
  const auto is_letter = [](unsigned char byte) { return std::isalpha(byte) != 0; };
  if (!has_labels_of_words_ || cell.empty() || !std::ranges::all_of(cell, is_letter) ||
      notation.markers.marks(cell, '.'))
    return;
  fail(
      "{0}: the target {1} is {2}, which may be a class or a missing value. Pass --not-missing {3} for a "
      "class, or "
      "--missing {3} to leave such rows out.",
      row.where(), quote(table_.columns()[place]), quote(cell), cell);
}

RowCoder::Verdict RowCoder::read(const TableRow& row) {
  if (!row.problem.empty()) return reject(row, row.problem);
  const Binding* target = purpose_ == Purpose::predicting ? nullptr : &bindings.back();
  // The other cells of such a row do not matter, as those of a footnote.
  if (target != nullptr &&
      std::isnan(target->plan->code_of(row.cells[target->place], target->notation).value_or(0))) {
    check_missing_label(row);
    ++without_target_;
    return Verdict::no_target;
  }
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    const Binding& binding = bindings[i];
    const std::string_view cell = row.cells[binding.place];
    const std::string& name = table_.columns()[binding.place];
    const std::optional<double> code = binding.plan->code_of(cell, binding.notation);
    const bool unseen =
        binding.plan->kind == Kind::category && code == ColumnPlan::kUnseen && purpose_ != Purpose::fitting;
    if (!code || (unseen && &binding == target)) return reject(row, binding.plan->complaint(name, cell));
    const auto describe = [&] {
      return fmt::format("{}: {} in column {}", row.where(), quote(cell), quote(name));
    };
    if (unseen && unseen_++ == 0) first_unseen_ = describe();
    if (binding.plan->is_far(*code) && far_++ == 0) first_far_ = describe();
    codes[i] = *code;
  }
  if (std::ranges::all_of(codes, [](double code) { return std::isnan(code); })) ++blank_;
  return Verdict::good;
}

std::vector<std::string> RowCoder::notes() const {
  std::vector<std::string> notes = table_.notes();
  if (std::ranges::any_of(bindings, [](const Binding& binding) { return binding.notation.decimal == ','; }))
    notes.emplace_back("Numbers are read with a decimal comma.");
  if (bad_ > 0)
    notes.push_back(fmt::format("Skipped {}. The first is {}.", count_of(bad_, "bad row"), first_bad_));
  if (without_target_ > 0)
    notes.push_back(fmt::format("Left out {} without a target.", count_of(without_target_, "row")));
  if (blank_ > 0)
    notes.push_back(
        fmt::format("In {}, every value that the model reads is missing.", count_of(blank_, "row")));
  if (unseen_ > 0) {
    notes.push_back(
        fmt::format("Rare or new categories count as none of the known ones, in {}. The first is {}.",
                    count_of(unseen_, "cell"), first_unseen_));
  }
  if (far_ > 0) {
    notes.push_back(fmt::format(
        "Warning: values far outside those that the model learnt from are pulled in, in {}. The first is {}.",
        count_of(far_, "cell"), first_far_));
  }
  return notes;
}

}  // namespace shoal::detail
