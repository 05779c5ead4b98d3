// The public face of a TablePlan.

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "data/tabular/plan.h"
#include "io/csv.h"

namespace shoal::data {
namespace {

using detail::ColumnPlan;
using detail::fail;
using Cells = std::map<std::string, std::string>;

/// `alike` has the row's cells by their folded names.
const std::string* find_cell(const ColumnPlan& column, const Cells& row, const Cells& alike) {
  if (const auto exact = row.find(column.name); exact != row.end()) return &exact->second;
  if (column.has_twin) return nullptr;
  auto cell = alike.find(column.name);
  if (cell == alike.end()) {
    cell = std::ranges::find(alike, detail::without_spaces(column.name),
                             [](const auto& entry) { return detail::without_spaces(entry.first); });
  }
  return cell == alike.end() ? nullptr : &cell->second;
}

/// With no file around it, only the table that training read tells what a comma in a number is.
std::optional<double> code_alone(const ColumnPlan& column, std::string_view cell) {
  if (cell.find(',') != std::string_view::npos)
    return column.kind == ColumnPlan::Kind::number && column.notation.decimal == 0
               ? std::nullopt
               : column.code_of(cell, column.notation);
  detail::Notation with_point = column.notation;
  with_point.decimal = '.';
  return column.code_of(cell, with_point);
}

}  // namespace

std::string Preparation::to_json() const { return detail::plan_json(*plan_, detail::WithNotation::yes); }

Preparation Preparation::from_json(std::string_view text) {
  return Preparation(std::make_shared<const detail::TablePlan>(detail::plan_from_json(text)));
}

Preparation Preparation::with_format(const TableFormat& format) const {
  detail::TablePlan plan = *plan_;
  const detail::Markers markers(format.missing, format.not_missing);
  const auto tell = [&](detail::Notation& notation) {
    if (format.decimal != 0) notation.decimal = format.decimal;
    if (format.date_order != DateOrder::unknown) notation.date_order = format.date_order;
    notation.markers = notation.markers.with(markers);
  };
  for (ColumnPlan& column : plan.columns) tell(column.notation);
  tell(plan.target.notation);
  if (!format.encoding.empty()) plan.encoding = format.encoding;
  return Preparation(std::make_shared<const detail::TablePlan>(std::move(plan)));
}

std::vector<std::int64_t> Preparation::embeddings() const {
  std::vector<std::int64_t> rows;
  for (const ColumnPlan& column : plan_->columns) {
    if (column.is_embedded) rows.push_back(column.embedding_rows());
  }
  return rows;
}

std::vector<std::string> Preparation::columns() const {
  std::set<std::string> names;
  for (const ColumnPlan& column : plan_->columns) names.insert(column.name);
  return {names.begin(), names.end()};
}

Preparation Preparation::join(const std::vector<Preparation>& parts) {
  if (parts.empty()) fail("there are no preparations to join. Pass one or more.");
  detail::TablePlan plan = parts.front().plan();
  plan.columns.clear();
  for (const Preparation& part : parts)
    std::ranges::copy(part.plan().columns, std::back_inserter(plan.columns));
  return Preparation(std::make_shared<const detail::TablePlan>(std::move(plan)));
}

bool Preparation::predicts(std::string_view column) const {
  if (plan_->target.has_twin) return column == plan_->target.name;
  return detail::without_spaces(column) == detail::without_spaces(plan_->target.name);
}
std::int64_t Preparation::feature_count() const { return static_cast<std::int64_t>(plan_->width()); }
const std::vector<std::string>& Preparation::labels() const { return plan_->target.categories.names(); }
std::int64_t Preparation::commonest_class() const { return plan_->commonest_class; }
double Preparation::to_value(double output) const {
  return plan_->target.mean + output * plan_->target.deviation;
}

Array Preparation::features(const std::vector<std::map<std::string, std::string>>& rows,
                            std::vector<std::string>* warnings) const {
  constexpr std::size_t kMostWarnings = 10;
  std::vector<double> codes;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    Cells alike;
    for (const auto& [name, cell] : rows[row]) alike[detail::fold_text(name)] = cell;
    for (const ColumnPlan& column : plan_->columns) {
      const std::string* cell = find_cell(column, rows[row], alike);
      if (cell == nullptr)
        fail("row {}: there is no column {}. Give it, null or empty if its value is missing.", row,
             detail::quote(column.name));
      const std::optional<double> code = code_alone(column, detail::trim_cell(*cell));
      if (!code) {
        fail("row {}: column {}: {} is not {}.", row, detail::quote(column.name), detail::quote(*cell),
             column.kind == ColumnPlan::Kind::number ? "a number. Write it as 1234.5"
             : column.kind == ColumnPlan::Kind::date ? "a date. Write it as 2024-11-25"
                                                     : "a time of day. Write it as 17:05");
      }
      if (warnings != nullptr && warnings->size() < kMostWarnings && column.is_far(*code)) {
        warnings->push_back(fmt::format(
            "row {}: {} in column {} is far outside the values that the model learnt from, and is pulled in.",
            row, detail::quote(*cell), detail::quote(column.name)));
      }
      codes.push_back(*code);
    }
  }
  return plan_->features(codes, plan_->columns.size());
}

}  // namespace shoal::data
