#include "data/tabular/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/fail.h"
#include "io/csv.h"

namespace shoal::detail {
namespace {

constexpr double kDay = 86400;
/// The cycles that a date is placed on, each as a sine and a cosine. The last needs a time of day.
constexpr std::array kPeriods{365.2425 * kDay, 7 * kDay, kDay};
/// In standard deviations. It keeps a wild value finite in a float, and all that follows from it.
constexpr double kFurthest = 1000;
/// How many standard deviations a feature can go beyond the range of the training rows.
constexpr double kReach = 4;

std::span<const double> periods_of(const ColumnPlan& column) {
  if (column.kind == ColumnPlan::Kind::clock) return std::span(kPeriods).last(1);
  return std::span(kPeriods).first(
      column.kind != ColumnPlan::Kind::date ? 0 : kPeriods.size() - (column.has_time ? 0 : 1));
}

/// Linear within the range of the training rows, and smoothly bounded beyond it.
double standardise(const ColumnPlan& column, double code) {
  const double inside = std::clamp(code, column.lowest, column.highest);
  const double excess = std::clamp((code - inside) / column.deviation, -kFurthest, kFurthest);
  const double value =
      (inside - column.mean) / column.deviation + excess / std::sqrt(1 + excess * excess / (kReach * kReach));
  return std::clamp(value, -kFurthest, kFurthest);
}

/// Without a known order, a date such as 02/02/2024 is still clear.
std::optional<double> parse_clear_date(std::string_view cell, data::DateOrder order) {
  const std::optional<double> date = parse_date(cell, order);
  if (date || order != data::DateOrder::unknown) return date;
  const std::optional<double> day_first = parse_date(cell, data::DateOrder::day_first);
  return day_first == parse_date(cell, data::DateOrder::month_first) ? day_first : std::nullopt;
}

}  // namespace

Categories::Categories(std::vector<std::string> names) : names_(std::move(names)) {
  for (std::size_t i = 0; i < names_.size(); ++i) {
    by_name_.emplace(names_[i], i);
    if (const auto [entry, is_new] = by_key_.emplace(key_of(names_[i], '.'), i); !is_new)
      entry->second.reset();
  }
}

std::string Categories::key_of(std::string_view cell, char decimal) {
  const std::optional<double> number = parse_number(cell, decimal);
  // Beyond this, a double takes neighbouring whole numbers for one.
  constexpr double kLargestExact = 0x1p53;
  if (number && std::abs(*number) < kLargestExact) return fmt::format("{}", *number);
  return fold_text(cell.substr(0, cell.size() - (cell.ends_with('.') ? 1 : 0)));
}

std::string Categories::name_of(std::string_view cell, char decimal) {
  std::string name(cell);
  if (decimal == '.' || !parse_number(cell, decimal)) return name;
  std::erase(name, '.');
  std::ranges::replace(name, ',', '.');
  return name;
}

std::optional<std::size_t> Categories::find(std::string_view cell, char decimal) const {
  const auto named = decimal == '.' ? by_name_.find(cell) : by_name_.find(name_of(cell, decimal));
  if (named != by_name_.end()) return named->second;
  const auto found = by_key_.find(key_of(cell, decimal));
  return found == by_key_.end() ? std::nullopt : found->second;
}

std::optional<double> ColumnPlan::code_of(std::string_view cell, const Notation& written) const {
  const char decimal = written.decimal_or_point();
  if (written.markers.marks(cell, decimal) ||
      (kind == Kind::category ? is_missing(cell) && !written.markers.spares(cell) && !categories.has(cell)
                              : is_missing_number(cell))) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  if (kind == Kind::number) return parse_number(cell, decimal);
  if (kind == Kind::date) return parse_clear_date(cell, written.date_order);
  if (kind == Kind::clock) return parse_clock(cell);
  const std::optional<std::size_t> index = categories.find(cell, decimal);
  return index ? static_cast<double>(*index) : kUnseen;
}

bool ColumnPlan::is_far(double code) const {
  return code < lowest - kReach * deviation || code > highest + kReach * deviation;
}

std::string ColumnPlan::complaint(std::string_view column, std::string_view cell) const {
  constexpr std::array kWanted{"a number", "a label that the model knows", "a date", "a time of day"};
  const bool is_word = kind != Kind::category && cell.find_first_of("0123456789") == std::string_view::npos;
  return fmt::format("column {}: {} is not {}{}", quote(column), quote(cell),
                     kWanted[static_cast<std::size_t>(kind)],
                     is_word ? " (if it marks a missing value, name it with --missing)" : "");
}

std::size_t ColumnPlan::width() const {
  if (is_embedded) return 1;
  return (kind == Kind::category ? categories.names().size() : 1 + 2 * periods_of(*this).size()) +
         (flags_missing ? 1 : 0);
}

void ColumnPlan::expand(double code, float* features) const {
  if (is_embedded) {
    *features = static_cast<float>(std::isnan(code) ? static_cast<double>(embedding_rows() - 1) : code + 1);
  } else if (std::isnan(code)) {
    // Zeros stand for the mean, and for no category.
    if (flags_missing) features[width() - 1] = 1;
  } else if (kind == Kind::category) {
    if (code != kUnseen) features[static_cast<std::size_t>(code)] = 1;
  } else {
    *features++ = static_cast<float>(standardise(*this, code));
    for (const double period : periods_of(*this)) {
      const double angle = 2 * std::numbers::pi * std::fmod(code, period) / period;
      *features++ = static_cast<float>(std::sin(angle));
      *features++ = static_cast<float>(std::cos(angle));
    }
  }
}

std::size_t TablePlan::width() const {
  std::size_t total = 0;
  for (const ColumnPlan& column : columns) total += column.width();
  return total;
}

Array TablePlan::features(std::span<const double> codes, std::size_t stride) const {
  const std::size_t rows = codes.size() / stride;
  return Array::build(DType::f32, {static_cast<std::int64_t>(rows), static_cast<std::int64_t>(width())},
                      [&](std::span<std::byte> bytes) {
                        std::ranges::fill(bytes, std::byte{0});
                        auto* next = reinterpret_cast<float*>(bytes.data());
                        for (std::size_t row = 0; row < rows; ++row) {
                          for (std::size_t i = 0; i < columns.size(); ++i) {
                            columns[i].expand(codes[row * stride + i], next);
                            next += columns[i].width();
                          }
                        }
                      });
}

}  // namespace shoal::detail
