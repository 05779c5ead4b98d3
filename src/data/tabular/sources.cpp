// The passes over a table: survey it, fit a plan unless there is one, and code its rows.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "data/row_store.h"
#include "data/tabular/fitting.h"
#include "data/tabular/row_coder.h"

namespace shoal::data {
namespace {

using detail::RowCoder;
using detail::RowStore;
using detail::Survey;
using detail::TableFiles;
using detail::TablePlan;
using detail::TableRow;

/// `codes` are rows that end in the target's.
Examples examples_of(const TablePlan& plan, const std::vector<double>& codes) {
  const std::size_t stride = plan.columns.size() + 1;
  std::vector<std::int32_t> classes;
  std::vector<float> values;
  for (std::size_t at = stride - 1; at < codes.size(); at += stride) {
    if (!plan.classifies()) {
      values.push_back(static_cast<float>((codes[at] - plan.target.mean) / plan.target.deviation));
      continue;
    }
    classes.push_back(static_cast<std::int32_t>(codes[at]));
    if (!plan.class_weights.empty()) values.push_back(static_cast<float>(plan.class_weights[classes.back()]));
  }
  const Array features = plan.features(codes, stride);
  if (!plan.classifies()) return {features, Array(values, {features.shape(0), 1})};
  return {features, array(classes), plan.class_weights.empty() ? Array() : array(values)};
}

Source<Examples> source_of(const Preparation& preparation, const std::shared_ptr<const RowStore>& rows) {
  detail::Checksum checksum;
  checksum.add_text(detail::plan_json(preparation.plan(), detail::WithNotation::no));
  checksum.add_text(rows->fingerprint());
  const auto read = [preparation, rows](Indices indices) {
    std::vector<double> codes(indices.size() * (preparation.plan().columns.size() + 1));
    rows->read(indices, std::as_writable_bytes(std::span(codes)));
    return examples_of(preparation.plan(), codes);
  };
  return {rows->rows(), read, checksum.hex(), rows->block()};
}

PreparedTable code_rows(TableFiles& table, const Survey& survey, const Preparation& preparation,
                        const Holdout& holdout, std::vector<std::string> notes) {
  RowCoder coder(preparation.plan(), table, survey, RowCoder::Purpose::examples);
  const std::size_t row_bytes = coder.codes.size() * sizeof(double);
  const std::array parts{std::make_shared<RowStore>(row_bytes), std::make_shared<RowStore>(row_bytes)};
  std::int64_t rows = 0;
  table.for_each_row([&](const TableRow& row) {
    if (coder.read(row) == RowCoder::Verdict::good)
      parts[holdout.validates(rows++) ? 1 : 0]->append(std::as_bytes(std::span(coder.codes)));
  });
  if (rows == 0) detail::fail("{} has no rows with a target. Pass a table that does.", table.name());
  std::ranges::move(coder.notes(), std::back_inserter(notes));
  return {preparation, source_of(preparation, parts[0]), source_of(preparation, parts[1]), std::move(notes)};
}

/// A table for a plan that exists, read as training's was where `format` leaves that open.
struct KnownTable {
  KnownTable(const Paths& files, const Preparation& preparation, const TableFormat& given,
             TableFiles::Rows rows)
      : table(files, as_in_training(given, preparation.plan()), preparation.columns(), rows),
        survey(table, places_in(preparation.plan(), rows == TableFiles::Rows::examples),
               preparation.plan().target.notation.markers.with({given.missing, given.not_missing})) {
    if (given.encoding.empty() && !table.format().encoding.empty()) {
      notes.push_back(fmt::format(
          "Files without a byte-order mark are read as {}, as in training; --encoding changes that.",
          table.format().encoding));
    }
  }

  static TableFormat as_in_training(TableFormat format, const TablePlan& plan) {
    if (format.encoding.empty()) format.encoding = plan.encoding;
    format.no_header = format.no_header || (plan.numbered_columns > 0 && format.header_line == 0);
    return format;
  }

  std::vector<std::size_t> places_in(const TablePlan& plan, bool with_target) {
    if (table.format().no_header && plan.numbered_columns > 0)
      table.number_like(plan.numbered_columns, plan.target.name);
    return RowCoder::places_of(plan, table, with_target);
  }

  TableFiles table;
  Survey survey;
  std::vector<std::string> notes;
};

}  // namespace

PreparedTable prepare_table(const Paths& files, const TableOptions& options) {
  TableFiles table(files, options.format, {options.target});
  const Survey survey(table, detail::candidate_columns(table, options),
                      {options.format.missing, options.format.not_missing});
  std::vector<std::string> notes;
  TablePlan plan = detail::choose_columns(table, survey, options, notes);
  detail::fit_statistics(plan, table, survey, options, notes);
  return code_rows(table, survey, Preparation(std::make_shared<const TablePlan>(std::move(plan))),
                   options.holdout, std::move(notes));
}

PreparedTable prepare_table(const Paths& files, const Preparation& preparation, const Holdout& holdout,
                            const TableFormat& format) {
  KnownTable known(files, preparation, format, TableFiles::Rows::examples);
  return code_rows(known.table, known.survey, preparation, holdout, known.notes);
}

std::vector<std::string> read_features(const Paths& files, const Preparation& preparation, std::int64_t batch,
                                       const std::function<void(const FeatureRows&)>& take,
                                       const std::string& id, const TableFormat& format) {
  if (batch < 1) detail::fail("read_features: the batch is {}. Use 1 or more.", batch);
  const TablePlan& plan = preparation.plan();
  KnownTable known(files, preparation, format, TableFiles::Rows::all);
  TableFiles& table = known.table;
  const Survey& survey = known.survey;
  const std::optional<std::size_t> id_place = id.empty() ? table.find(plan.id) : table.require(id, "--id");
  if (survey.rows() == 0) detail::fail("{} has a header but no rows. Pass a table with data.", table.name());
  // Half a result would be worse than none.
  RowCoder checker(plan, table, survey, RowCoder::Purpose::predicting);
  table.for_each_row([&](const TableRow& row) { checker.read(row); });

  RowCoder coder(plan, table, survey, RowCoder::Purpose::predicting);
  FeatureRows rows{{}, id_place ? table.columns()[*id_place] : "", {}, {}};
  std::vector<double> codes;
  const auto flush = [&] {
    rows.features = plan.features(codes, plan.columns.size());
    take(rows);
    codes.clear();
    rows.ids.clear();
    rows.skipped.clear();
  };
  table.for_each_row([&](const TableRow& row) {
    rows.skipped.push_back(coder.read(row) == RowCoder::Verdict::bad);
    if (rows.skipped.back()) std::ranges::fill(coder.codes, NAN);
    codes.insert(codes.end(), coder.codes.begin(), coder.codes.end());
    if (id_place) rows.ids.emplace_back(row.cells.empty() ? "" : row.cells[*id_place]);
    if (std::ssize(rows.skipped) == batch) flush();
  });
  if (!rows.skipped.empty()) flush();
  std::ranges::move(coder.notes(), std::back_inserter(known.notes));
  return known.notes;
}

}  // namespace shoal::data
