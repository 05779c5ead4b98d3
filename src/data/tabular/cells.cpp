#include "data/tabular/cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <utility>

#include <utf8proc.h>

namespace shoal::detail {
namespace {

using data::DateOrder;
using Marks = std::initializer_list<std::string_view>;

constexpr std::string_view kNoBreakSpace = "\u00A0";
constexpr std::string_view kNarrowSpace = "\u202F";
/// NFKC, without case.
constexpr auto kNormalForm =
    static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);
/// Sums of squares of such numbers are still finite.
constexpr double kLargestNumber = 1e140;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
char lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

bool is_one_of(std::string_view cell, Marks words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return std::ranges::equal(cell, word, {}, lower); });
}

bool drop_prefix(std::string_view& text, Marks marks) {
  const auto* found =
      std::ranges::find_if(marks, [&](std::string_view mark) { return text.starts_with(mark); });
  if (found != marks.end()) text.remove_prefix(found->size());
  return found != marks.end();
}

bool drop_suffix(std::string_view& text, Marks marks) {
  const auto* found =
      std::ranges::find_if(marks, [&](std::string_view mark) { return text.ends_with(mark); });
  if (found != marks.end()) text.remove_suffix(found->size());
  return found != marks.end();
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits(text.begin(), std::ranges::find_if_not(text, is_digit));
  text.remove_prefix(digits.size());
  return digits;
}

std::optional<double> parse_plain(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  // Adding 0 turns -0 into 0, so that both are one label.
  return error == std::errc() && end == text.end() && std::abs(value) <= kLargestNumber
             ? std::optional(value + 0.0)
             : std::nullopt;
}

/// Digits in groups, then perhaps a fraction and an exponent.
std::optional<double> parse_grouped(std::string_view text, char decimal) {
  std::string plain(take_digits(text));
  const bool may_group = !plain.empty() && plain.size() <= 3 && plain.front() != '0';
  while (may_group &&
         drop_prefix(text, {decimal == '.' ? "," : ".", " ", "'", kNoBreakSpace, kNarrowSpace})) {
    const std::string_view group = take_digits(text);
    if (group.size() != 3) return std::nullopt;
    plain += group;
  }
  if (text.starts_with(decimal)) {
    text.remove_prefix(1);
    plain.append(".").append(take_digits(text));
  }
  if (plain.empty() || (!text.empty() && lower(text.front()) != 'e')) return std::nullopt;
  return parse_plain(plain.append(text));
}

/// One field of a date: a number, or the name of a month.
struct Field {
  int value = 0;
  /// 0 for a name.
  std::size_t digits = 0;
};

std::optional<Field> take_number(std::string_view& text, std::size_t most_digits) {
  const std::string_view digits = take_digits(text);
  if (digits.empty() || digits.size() > most_digits) return std::nullopt;
  Field field{0, digits.size()};
  std::from_chars(digits.begin(), digits.end(), field.value);
  return field;
}

std::optional<Field> take_field(std::string_view& text) {
  if (text.empty() || is_digit(text.front())) return take_number(text, 4);
  constexpr std::array<std::string_view, 12> kMonths{"january",   "february", "march",    "april",
                                                     "may",       "june",     "july",     "august",
                                                     "september", "october",  "november", "december"};
  const std::string_view word = text.substr(0, text.find_first_of(" -/.,"));
  for (std::size_t month = 0; month < kMonths.size() && word.size() >= 3; ++month) {
    if (!is_one_of(word, {kMonths[month].substr(0, word.size())})) continue;
    text.remove_prefix(word.size());
    return Field{static_cast<int>(month) + 1, 0};
  }
  return std::nullopt;
}

std::optional<double> days_since_1970(int year, int month, int day) {
  if (month > 12 || day > 31) return std::nullopt;
  const auto date = std::chrono::year(year) / month / day;
  if (!date.ok()) return std::nullopt;
  return static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
}

/// Whether four digits beside only a month are more likely a year than a code.
bool is_likely_year(int year) { return year >= 1800 && year < 2200; }

/// 20240313, in days since 1970.
std::optional<double> take_compact_day(std::string_view& text) {
  const std::optional<Field> all = take_number(text, 8);
  if (!all || !is_likely_year(all->value / 10000)) return std::nullopt;
  return days_since_1970(all->value / 10000, all->value / 100 % 100, all->value % 100);
}

/// 2024-03, 03/2024 or March 2024, in days since 1970.
std::optional<double> parse_month(std::string_view text) {
  std::optional<Field> year = take_field(text);
  if (!drop_prefix(text, {", ", "-", "/", " "})) return std::nullopt;
  std::optional<Field> month = take_field(text);
  if (!year || !month || !text.empty()) return std::nullopt;
  if (month->digits == 4) std::swap(year, month);
  if (month->digits > 2 || !is_likely_year(year->value)) return std::nullopt;
  return days_since_1970(year->value, month->value, 1);
}

/// Days since 1970.
std::optional<double> take_day(std::string_view& text, DateOrder order) {
  if (std::string_view rest = text; take_digits(rest).size() == 8) return take_compact_day(text);
  std::array<Field, 3> fields;
  std::array<char, 2> marks{};
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const std::optional<Field> field = take_field(text);
    if (!field) return std::nullopt;
    fields[i] = *field;
    if (i == marks.size()) break;
    marks[i] = text.empty() ? '\0' : text.front();
    if (!drop_prefix(text, {", ", ". ", "-", "/", ".", " "})) return std::nullopt;
  }
  auto [day, month, year] = fields;
  const bool named = day.digits == 0 || month.digits == 0;
  if (!named && (marks[0] != marks[1] || marks[0] == ' ' || marks[0] == ',')) return std::nullopt;
  if (day.digits == 4 || (day.digits == 2 && year.digits <= 2 && order == DateOrder::year_first)) {
    std::swap(day, year);
  } else if (day.digits == 0 || (!named && order == DateOrder::month_first)) {
    std::swap(day, month);
  } else if (!named && order != DateOrder::day_first && marks[0] != '.') {
    return std::nullopt;
  }
  if (day.digits == 0 || (year.digits != 4 && year.digits != 2)) return std::nullopt;
  // POSIX's rule for two digits.
  if (year.digits == 2) year.value += year.value < 69 ? 2000 : 1900;
  return days_since_1970(year.value, month.value, day.value);
}

/// "Z", "UTC", "+05:30", "-0800" or "+01", in seconds.
std::optional<double> parse_zone(std::string_view text) {
  if (text.empty() || is_one_of(text, {"z", "utc", "gmt"})) return 0;
  const double sign = text.front() == '-' ? -1 : 1;
  std::optional<Field> hours = drop_prefix(text, {"+", "-"}) ? take_number(text, 4) : std::nullopt;
  if (!hours) return std::nullopt;
  std::optional<Field> minutes = drop_prefix(text, {":"}) ? take_number(text, 2) : Field();
  if (hours->digits == 4) minutes = Field{std::exchange(hours->value, hours->value / 100) % 100};
  if (!minutes || !text.empty() || hours->value > 23) return std::nullopt;
  return sign * (hours->value * 3600 + minutes->value * 60);
}

/// Seconds from midnight in UTC.
std::optional<double> parse_time(std::string_view text) {
  std::optional<Field> hour = take_number(text, 2);
  if (!drop_prefix(text, {":"})) return std::nullopt;
  const std::optional<Field> minute = take_number(text, 2);
  const std::optional<Field> second = drop_prefix(text, {":"}) ? take_number(text, 2) : Field();
  if (!hour || !minute || !second || hour->value > 24 || minute->value > 59 || second->value > 60)
    return std::nullopt;
  const double fraction =
      drop_prefix(text, {".", ","}) ? parse_plain("0." + std::string(take_digits(text))).value_or(0) : 0;
  text = trim_cell(text);
  if (drop_prefix(text, {"AM", "am"})) hour->value %= 12;
  if (drop_prefix(text, {"PM", "pm"})) hour->value = hour->value % 12 + 12;
  const std::optional<double> zone = parse_zone(trim_cell(text));
  if (!zone) return std::nullopt;
  return hour->value * 3600 + minute->value * 60 + second->value + fraction - *zone;
}

}  // namespace

Markers::Markers(std::vector<std::string> missing, std::vector<std::string> not_missing)
    : missing_(std::move(missing)), not_missing_(std::move(not_missing)) {
  for (const std::string& marker : missing_) {
    if (const std::optional<double> value = parse_number(marker, '.')) values_.push_back(*value);
  }
}

Markers Markers::with(const Markers& newer) const {
  const auto both = [&](std::vector<std::string> cells, const std::vector<std::string>& added) {
    std::erase_if(cells,
                  [&](const std::string& cell) { return newer.marks(cell, '.') || newer.spares(cell); });
    cells.insert(cells.end(), added.begin(), added.end());
    return cells;
  };
  return {both(missing_, newer.missing_), both(not_missing_, newer.not_missing_)};
}

bool Markers::marks(std::string_view cell, char decimal) const {
  if (std::ranges::count(missing_, cell) > 0) return true;
  const std::optional<double> value = values_.empty() ? std::nullopt : parse_number(cell, decimal);
  return value && std::ranges::count(values_, *value) > 0;
}

bool Markers::spares(std::string_view cell) const { return std::ranges::count(not_missing_, cell) > 0; }

std::string_view trim_cell(std::string_view text) {
  const auto is_visible = [](char letter) { return letter > ' ' && letter < '\x7f'; };
  if (text.empty() || (is_visible(text.front()) && is_visible(text.back()))) return text;
  const Marks spaces{" ", "\t", "\n", kNoBreakSpace, kNarrowSpace, "\u3000", "\uFEFF"};
  while (drop_prefix(text, spaces) || drop_suffix(text, spaces)) {
  }
  return text;
}

std::string fold_text(std::string_view text) {
  std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> normal(nullptr, std::free);
  if (std::ranges::any_of(text, [](unsigned char byte) { return byte >= 0x80; })) {
    utf8proc_uint8_t* mapped = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                                     &mapped, kNormalForm);
    normal.reset(mapped);
    if (length >= 0) text = {reinterpret_cast<const char*>(mapped), static_cast<std::size_t>(length)};
  }
  std::string folded;
  bool gap = false;
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) <= ' ' || letter == '_') {
      gap = !folded.empty();
    } else {
      if (std::exchange(gap, false)) folded.push_back(' ');
      folded.push_back(lower(letter));
    }
  }
  return folded;
}

std::string without_spaces(std::string_view name) {
  std::string key = fold_text(name);
  std::erase(key, ' ');
  return key;
}

bool has_word_id(std::string_view name) {
  const auto is_upper = [&](std::size_t at) {
    return at < name.size() && name[at] >= 'A' && name[at] <= 'Z';
  };
  // A byte beyond ASCII is part of a letter.
  const auto is_lower = [&](std::size_t at) {
    return at < name.size() &&
           ((name[at] >= 'a' && name[at] <= 'z') || static_cast<unsigned char>(name[at]) >= 0x80);
  };
  const auto is_letter = [&](std::size_t at) { return is_upper(at) || is_lower(at); };
  const auto is_boundary = [&](std::size_t at) {
    return at == 0 || !is_letter(at - 1) || !is_letter(at) ||
           (is_upper(at) && (is_lower(at - 1) || is_lower(at + 1)));
  };
  for (std::size_t at = 0; at + 2 <= name.size(); ++at) {
    if (is_one_of(name.substr(at, 2), {"id"}) && is_boundary(at) && is_boundary(at + 2)) return true;
  }
  return false;
}

bool is_missing(std::string_view cell) {
  return cell.empty() || (!is_digit(cell.back()) &&
                          is_one_of(cell, {"na", "n/a", "#n/a", "<na>", "null", "nan", "nat", "\\n"}));
}

bool is_missing_number(std::string_view cell) {
  return is_missing(cell) || (!is_digit(cell.back()) && is_one_of(cell, {"-", "--", "?", ".", "none"}));
}

std::optional<double> parse_number(std::string_view cell, char decimal) {
  if (decimal == '.') {
    if (const std::optional<double> value = parse_plain(cell)) return value;
  }
  if (std::ranges::none_of(cell, is_digit)) return std::nullopt;
  const Marks minus{"-", "\u2212"};
  const Marks currency{"$", "€", "£", "¥"};
  bool negative = cell.starts_with('(') && cell.ends_with(')');
  if (negative) cell = cell.substr(1, cell.size() - 2);
  if (!negative && !drop_prefix(cell, {"+"})) negative = drop_prefix(cell, minus) || drop_suffix(cell, minus);
  const bool percent = drop_suffix(cell, {"%"});
  if (!percent && !drop_prefix(cell, currency)) drop_suffix(cell, currency);
  cell = trim_cell(cell);
  negative = negative || drop_prefix(cell, minus);
  const std::optional<double> value = parse_grouped(cell, decimal);
  if (!value) return std::nullopt;
  return (negative ? -*value : *value) / (percent ? 100 : 1) + 0.0;
}

std::optional<double> parse_date(std::string_view cell, DateOrder order) {
  constexpr double kDay = 86400;
  std::string_view rest = cell;
  const std::optional<double> day = take_day(rest, order);
  if (!day) {
    const std::optional<double> month = parse_month(cell);
    return month ? std::optional(*month * kDay) : std::nullopt;
  }
  if (rest.empty()) return *day * kDay;
  const std::optional<double> time = drop_prefix(rest, {"T", ", ", " "}) ? parse_time(rest) : std::nullopt;
  return time ? std::optional(*day * kDay + *time) : std::nullopt;
}

std::optional<double> parse_clock(std::string_view cell) {
  // A score or a ratio, such as 3:1, has one digit there.
  const std::size_t colon = cell.find(':');
  return colon <= 2 && colon + 2 < cell.size() && is_digit(cell[colon + 2]) ? parse_time(cell) : std::nullopt;
}

}  // namespace shoal::detail
