#include "data/tabular/survey.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <tuple>

#include "base/fail.h"
#include "data/permutation.h"
#include "data/tabular/sum_rows.h"
#include "io/csv.h"

namespace shoal::detail {
namespace {

using data::DateOrder;

/// With this share of numbers or dates a column is of that kind, and its other cells are errors.
constexpr double kClearMajority = 0.8;

/// Positive for the first way, negative for the second. A column goes by the rest of its table unless its own
/// evidence outweighs its doubtful cells, so that one slip of the keyboard cannot change what they mean.
std::int64_t lead_of(const Readings& column, std::int64_t lead_of_table) {
  const std::int64_t own = column.only_first - column.only_second;
  return std::abs(own) > column.ambiguous || lead_of_table == 0 ? own : lead_of_table;
}

}  // namespace

bool Readings::add(std::optional<double> first, std::optional<double> second, const TableRow& row,
                   std::string_view cell) {
  if (!first && !second) return false;
  ++(!second ? only_first : !first ? only_second : first == second ? agreeing : ambiguous);
  if (ambiguous > 0 && example.empty()) {
    where = row.where();
    example = cell;
  }
  return true;
}

void DistinctCounter::add(std::size_t hash) {
  ++cells;
  const std::uint64_t mixed = mix(hash);
  if (smallest.size() == most && mixed >= smallest.back()) return;
  const auto place = std::ranges::lower_bound(smallest, mixed);
  if (place != smallest.end() && *place == mixed) return;
  smallest.insert(place, mixed);
  if (smallest.size() > most) smallest.pop_back();
}

std::int64_t DistinctCounter::distinct() const {
  if (smallest.size() < most) return std::ssize(smallest);
  const double estimate = static_cast<double>(most - 1) * 0x1p64 / static_cast<double>(smallest.back());
  return std::llround(std::clamp(estimate, static_cast<double>(most), static_cast<double>(cells)));
}

std::pair<double, double> ColumnSurvey::add(std::string_view cell, const TableRow& row,
                                            const Markers& markers) {
  constexpr std::pair<double, double> kNoNumber{NAN, NAN};
  if (is_missing(cell) && !markers.spares(cell)) return kNoNumber;
  const std::optional<double> point = parse_number(cell, '.');
  const std::size_t mark = cell.find_first_of(".,");
  // Most cells are plain decimals, which only three digits after the point leave in doubt.
  const bool plain = point && mark != std::string_view::npos && cell[mark] == '.' &&
                     cell.size() != mark + 4 && cell.back() >= '0' && cell.back() <= '9';
  const std::optional<double> comma = mark == std::string_view::npos ? point
                                      : plain                        ? std::nullopt
                                                                     : parse_number(cell, ',');
  // An ambiguous number may be a marker in only one of its readings.
  if ((!point || !comma || point == comma) && markers.marks(cell, point ? '.' : ',')) return kNoNumber;
  ++filled;
  if (numbers.add(point, comma, row, cell)) {
    const double value = point ? *point : *comma;
    values.add(std::hash<double>()(value));
    all_whole = all_whole && value == std::floor(value);
    numbers_rows =
        numbers_rows && (numbers.readable() == 1 ? value == 0 || value == 1 : value == last_number + 1);
    zero_padded = zero_padded || (cell.size() > 1 && cell.front() == '0' && mark == std::string_view::npos);
    if (compact_dates + 1 == numbers.readable() && parse_date(cell, DateOrder::unknown)) ++compact_dates;
    last_number = value;
    return {point.value_or(NAN), comma.value_or(NAN)};
  }
  if (is_missing_number(cell)) {
    ++placeholders;
  } else if (const std::optional<double> clock = parse_clock(cell)) {
    clocks.add(clock, clock, row, cell);
  } else if (!add_date(cell, row)) {
    texts.add(std::hash<std::string_view>()(cell));
    const std::int64_t gaps = std::ranges::count(cell, ' ');
    words += 1 + gaps;
    if (cell.find_first_not_of("0123456789-/:") == std::string_view::npos) ++lookalikes;
    const std::string_view first_word = cell.substr(0, cell.find(' '));
    with_units += gaps == 1 && (parse_number(first_word, '.') || parse_number(first_word, ',')) ? 1 : 0;
    if (first_text.empty()) first_text = quote(cell);
  }
  return kNoNumber;
}

bool ColumnSurvey::add_date(std::string_view cell, const TableRow& row) {
  const std::optional<double> day_first = parse_date(cell, DateOrder::day_first);
  const std::optional<double> month_first = parse_date(cell, DateOrder::month_first);
  const std::optional<double> year_first = parse_date(cell, DateOrder::year_first);
  if (day_first && month_first && day_first != month_first && cell.find('.') <= 2) ++dotted_dates;
  if (year_first) ++year_first_dates;
  if (year_first &&
      std::ranges::count_if(cell, [](char letter) { return letter < '0' || letter > '9'; }) == 1)
    ++months;
  if (year_first && cell.find('-') == 2 && cell.rfind('-', 5) == 5) ++short_dashed_dates;
  return day_first || month_first ? dates.add(day_first, month_first, row, cell)
                                  : dates.add(year_first, year_first, row, cell);
}

bool ColumnSurvey::is_mostly(const Readings& kind) const {
  return kind.readable() > 0 &&
         static_cast<double>(kind.readable()) >= kClearMajority * static_cast<double>(filled - placeholders);
}

Survey::Survey(TableFiles& table, std::vector<std::size_t> wanted, const Markers& markers) : table_(table) {
  std::ranges::sort(wanted);
  wanted.erase(std::ranges::unique(wanted).begin(), wanted.end());
  if (const std::vector<std::int64_t> sums = scan(table, wanted, markers); !sums.empty()) {
    table.mark_sums(sums);
    scan(table, wanted, markers);
  }
  for (const ColumnSurvey& column : columns_) {
    if (column.is_mostly(column.numbers))
      lead_of_point_ += column.numbers.only_first - column.numbers.only_second;
    if (column.is_mostly(column.dates)) lead_of_day_ += column.dates.only_first - column.dates.only_second;
  }
}

std::vector<std::int64_t> Survey::scan(TableFiles& table, const std::vector<std::size_t>& wanted,
                                       const Markers& markers) {
  rows_ = 0;
  columns_.assign(table.columns().size(), {});
  // Whether such numbers repeat takes a closer count.
  for (const std::size_t column : wanted) {
    if (has_word_id(table.columns()[column])) columns_[column].values.most = columns_[column].texts.most;
  }
  // The decimal mark is not known yet, so sums are looked for with each.
  std::array sums{SumRows(wanted.size()), SumRows(wanted.size())};
  std::vector<double> with_point(wanted.size());
  std::vector<double> with_comma(wanted.size());
  std::string_view file;
  table.for_each_row([&](const TableRow& row) {
    ++rows_;
    if (std::exchange(file, row.file) != row.file) std::ranges::for_each(sums, &SumRows::end_file);
    if (!row.problem.empty()) {
      table.reject(row, row.problem);
      return;
    }
    for (std::size_t i = 0; i < wanted.size(); ++i)
      std::tie(with_point[i], with_comma[i]) = columns_[wanted[i]].add(row.cells[wanted[i]], row, markers);
    sums[0].add(row.number, with_point);
    sums[1].add(row.number, with_comma);
  });
  std::ranges::for_each(sums, &SumRows::end_file);
  return sums[sums[0].found().empty() ? 1 : 0].found();
}

Notation Survey::notation_of(std::size_t column, ColumnPlan::Kind kind, const ColumnPlan* trained) const {
  using Kind = ColumnPlan::Kind;
  const Notation known = trained != nullptr ? trained->notation : Notation();
  Notation notation{.markers = known.markers.with({table_.format().missing, table_.format().not_missing})};
  if (kind == Kind::date) notation.date_order = date_order_of(column, known.date_order);
  if (kind == Kind::number ||
      (kind == Kind::category && columns_[column].is_mostly(columns_[column].numbers)))
    notation.decimal = decimal_of(column, trained);
  return notation;
}

char Survey::decimal_of(std::size_t column, const ColumnPlan* trained) const {
  if (table_.format().decimal != 0) return table_.format().decimal;
  const Readings& numbers = columns_[column].numbers;
  if (const std::int64_t lead = lead_of(numbers, lead_of_point_); lead != 0) return lead < 0 ? ',' : '.';
  const char known = trained != nullptr ? trained->notation.decimal : '\0';
  if (numbers.ambiguous == 0) return known;

  const char assumed = known != 0 ? known : '.';
  const double value = parse_number(numbers.example, assumed).value_or(0);
  const double other = parse_number(numbers.example, assumed == '.' ? ',' : '.').value_or(0);
  bool is_doubtful = false;
  if (known != 0) {
    is_doubtful = trained->is_far(value) && !trained->is_far(other);
  } else {
    // Where commas are decimal, files have semicolons. Elsewhere 1.292 is what it seems, unless it stands
    // beside 686, or the model expects thousands.
    is_doubtful = table_.has_semicolons() || numbers.example.find(',') != std::string::npos ||
                  (trained == nullptr ? numbers.agreeing > 0
                                      : std::abs(other - trained->mean) < std::abs(value - trained->mean));
  }
  if (!is_doubtful) return assumed;
  fail(
      "{}: column {}: {} may have decimals or thousands, and no other number tells. Pass --decimal point or "
      "--decimal comma.",
      numbers.where, quote(table_.columns()[column]), quote(numbers.example));
}

DateOrder Survey::date_order_of(std::size_t column, DateOrder known) const {
  if (table_.format().date_order != DateOrder::unknown) return table_.format().date_order;
  const ColumnSurvey& survey = columns_[column];
  const Readings& dates = survey.dates;
  if (known == DateOrder::year_first) {
    if (survey.year_first_dates == dates.readable()) return known;
    known = DateOrder::unknown;
  }
  if (dates.readable() > 0 && survey.short_dashed_dates == dates.readable()) {
    if (known == DateOrder::day_first || (known == DateOrder::month_first && dates.only_first == 0))
      return known;
    fail(
        "{}: column {}: its dates may begin with the year or end with it. Pass --date-order ymd, dmy or mdy.",
        table_.name(), quote(table_.columns()[column]));
  }
  if (const std::int64_t lead = lead_of(dates, lead_of_day_); lead != 0)
    return lead < 0 ? DateOrder::month_first : DateOrder::day_first;
  if (dates.ambiguous == 0 || known != DateOrder::unknown) return known;
  // Those who write dots put the day first.
  if (survey.dotted_dates == dates.ambiguous) return DateOrder::day_first;
  fail(
      "{}: column {}: {} may have the day or the month first, and no other date tells. Pass --date-order dmy "
      "or "
      "--date-order mdy.",
      dates.where, quote(table_.columns()[column]), quote(dates.example));
}

}  // namespace shoal::detail
