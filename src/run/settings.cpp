#include "shoal/settings.h"

#include <array>
#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "base/fail.h"
#include "shoal/tree.h"

namespace shoal {
namespace {

std::string_view without_spaces(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

template <class Number>
void parse_number(const GivenSetting& given, Number& field) {
  const std::string written = to_string(given.value);
  const std::string_view text = without_spaces(written);
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), field);
  if (error == std::errc::result_out_of_range) detail::fail("{}: {} is out of range.", given.origin, text);
  const auto number = static_cast<double>(field);
  if (error != std::errc() || rest != text.end() || !std::isfinite(number) || number < given.least) {
    detail::fail("{}: \"{}\" will not do. Use a {}number of at least {}.", given.origin, text,
                 std::is_integral_v<Number> ? "whole " : "", given.least);
  }
}

constexpr std::array kBinaryUnits{"B", "KiB", "MiB", "GiB", "TiB"};

/// 0 if `text` is not an amount in one of the units of bytes or of `more`.
std::int64_t bytes_in(std::string_view text, std::map<std::string, double> more = {}) {
  more.insert({{"", 1},
               {"B", 1},
               {"KB", 1e3},
               {"MB", 1e6},
               {"GB", 1e9},
               {"TB", 1e12},
               {"KiB", 0x1p10},
               {"MiB", 0x1p20},
               {"GiB", 0x1p30},
               {"TiB", 0x1p40}});
  double amount = 0;
  std::string unit(std::from_chars(text.begin(), text.end(), amount).ptr, text.end());
  std::erase(unit, ' ');
  const double bytes = more.contains(unit) ? amount * more.at(unit) : 0;
  return bytes >= 1 && bytes < 0x1p62 ? static_cast<std::int64_t>(bytes) : 0;
}

}  // namespace

std::string to_string(const Setting& setting) {
  return std::visit(
      []<class T>(const T& value) {
        if constexpr (detail::kIs<T, std::vector>) {
          return fmt::format("{}", fmt::join(value, ","));
        } else {
          return fmt::format("{}", value);
        }
      },
      setting);
}

std::string ByteCount::rounded() const {
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kBinaryUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, unit == 0 || amount >= 100 ? 0 : 1, kBinaryUnits.at(unit));
}

std::string ByteCount::exact() const {
  std::int64_t amount = bytes;
  std::size_t unit = 0;
  for (; amount % 1024 == 0 && unit + 1 < kBinaryUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{}{}", amount, kBinaryUnits.at(unit));
}

void parse_setting(const GivenSetting& given, bool& field) {
  const std::string text = to_string(given.value);
  if (text != "true" && text != "false")
    detail::fail("{}: \"{}\" will not do. Use true or false.", given.origin, text);
  field = text == "true";
}

void parse_setting(const GivenSetting& given, int& field) { parse_number(given, field); }
void parse_setting(const GivenSetting& given, std::int64_t& field) { parse_number(given, field); }
void parse_setting(const GivenSetting& given, std::uint64_t& field) { parse_number(given, field); }
void parse_setting(const GivenSetting& given, double& field) { parse_number(given, field); }
void parse_setting(const GivenSetting& given, std::string& field) { field = to_string(given.value); }
void parse_setting(const GivenSetting& given, std::filesystem::path& field) {
  field = to_string(given.value);
}

void parse_setting(const GivenSetting& given, std::vector<std::int64_t>& field) {
  std::vector<std::string> parts;
  parse_setting(given, parts);
  field.clear();
  for (const std::string& part : parts)
    parse_setting({part, given.origin, given.least}, field.emplace_back());
}

void parse_setting(const GivenSetting& given, std::vector<std::string>& field) {
  // The elements of a real list may hold commas.
  if (const auto* list = std::get_if<std::vector<std::string>>(&given.value)) {
    field = *list;
    return;
  }
  field.clear();
  const std::string written = to_string(given.value);
  for (std::string_view text = written; !text.empty();) {
    // "\," is a comma within an element.
    std::size_t comma = text.find(',');
    while (comma != std::string_view::npos && comma > 0 && text[comma - 1] == '\\')
      comma = text.find(',', comma + 1);
    std::string& element = field.emplace_back(without_spaces(text.substr(0, comma)));
    for (std::size_t at = 0; (at = element.find("\\,", at)) != std::string::npos;) element.erase(at++, 1);
    text.remove_prefix(comma == std::string_view::npos ? text.size() : comma + 1);
  }
}

void parse_setting(const GivenSetting& given, Paths& field) {
  const auto* list = std::get_if<std::vector<std::string>>(&given.value);
  field = list != nullptr ? Paths(*list) : Paths(to_string(given.value));
  std::erase(field.entries, "");
}

void parse_setting(const GivenSetting& given, ByteCount& field) {
  const std::string text = to_string(given.value);
  field.bytes = bytes_in(text);
  if (field.bytes == 0)
    detail::fail("{} is \"{}\". Give a size, such as 512MiB or 4GiB.", given.origin, text);
}

void parse_setting(const GivenSetting& given, ByteRate& field) {
  const std::string written = to_string(given.value);
  std::string_view text = written;
  if (text.ends_with("/s")) text.remove_suffix(2);
  field.bytes =
      bytes_in(text, {{"", 0}, {"Kbit", 1e3 / 8}, {"Mbit", 1e6 / 8}, {"Gbit", 1e9 / 8}, {"Tbit", 1e12 / 8}});
  if (field.bytes == 0)
    detail::fail("{} is \"{}\". Give a rate per second, such as 10Gbit or 25GB.", given.origin, written);
}

Setting to_setting(const std::string& field) { return field; }
Setting to_setting(const std::filesystem::path& field) { return field.string(); }

Setting to_setting(const Paths& field) {
  return field.entries.size() > 1 ? Setting(field.entries) : Setting(field.name());
}

Setting to_setting(std::uint64_t field) {
  if (std::in_range<std::int64_t>(field)) return static_cast<std::int64_t>(field);
  return std::to_string(field);
}

Setting to_setting(ByteCount field) { return field.bytes == 0 ? "" : field.exact(); }
Setting to_setting(ByteRate field) { return field.bytes == 0 ? "" : fmt::format("{}B", field.bytes); }

std::string SettingInfo::description() const {
  return default_text.empty() || is_required ? help : fmt::format("{} (default: {})", help, default_text);
}

bool SettingInfo::is_unset(const Setting& value) const {
  // An empty list of numbers is a choice, such as no hidden layers.
  return value == Setting(std::string()) || value == Setting(std::vector<std::string>()) ||
         (least > 0 && to_string(value) == "0");
}

void SettingInfo::check_range(const Setting& value) const {
  const auto* number = std::get_if<std::int64_t>(&value);
  if (number == nullptr || *number >= least) return;
  std::string field = name;
  std::ranges::replace(field, '-', '_');
  detail::fail("{} is {}. Use {} or more.", field, *number, least);
}

}  // namespace shoal
