#include "values.h"

#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <type_traits>

namespace shoal::cli {
namespace {

std::string_view trim(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

template <class Number>
void parse_number(const Written& written, Number& value) {
  const std::string_view text = trim(written.text);
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc::result_out_of_range) refuse("{}: {} is out of range.", written.origin, text);
  const auto number = static_cast<double>(value);
  if (error != std::errc() || rest != text.end() || !std::isfinite(number) || number < written.least) {
    refuse("{}: \"{}\" will not do. Use a {}number of at least {}.", written.origin, text,
           std::is_integral_v<Number> ? "whole " : "", written.least);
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

std::string rounded_size(std::int64_t bytes) {
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kBinaryUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, unit == 0 || amount >= 100 ? 0 : 1, kBinaryUnits.at(unit));
}

std::string exact_size(std::int64_t bytes) {
  std::size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < kBinaryUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{}{}", bytes, kBinaryUnits.at(unit));
}

void parse(const Written& written, ByteCount& value) {
  value.bytes = bytes_in(written.text);
  if (value.bytes == 0)
    refuse("{} is \"{}\". Give a size, such as 512MiB or 4GiB.", written.origin, written.text);
}

void parse(const Written& written, ByteRate& value) {
  std::string_view text = written.text;
  if (text.ends_with("/s")) text.remove_suffix(2);
  value.bytes =
      bytes_in(text, {{"", 0}, {"Kbit", 1e3 / 8}, {"Mbit", 1e6 / 8}, {"Gbit", 1e9 / 8}, {"Tbit", 1e12 / 8}});
  if (value.bytes == 0)
    refuse("{} is \"{}\". Give a rate per second, such as 10Gbit or 25GB.", written.origin, written.text);
}

void parse(const Written& written, std::string& value) { value = written.text; }

void parse(const Written& written, bool& value) {
  if (written.text != "true" && written.text != "false") {
    refuse("{}: \"{}\" will not do. Use true or false.", written.origin, written.text);
  }
  value = written.text == "true";
}

void parse(const Written& written, int& value) { parse_number(written, value); }
void parse(const Written& written, std::int64_t& value) { parse_number(written, value); }
void parse(const Written& written, std::uint64_t& value) { parse_number(written, value); }
void parse(const Written& written, double& value) { parse_number(written, value); }

void parse(const Written& written, std::vector<std::int64_t>& values) {
  values.clear();
  for (const std::string& part : split_list(written.text)) {
    parse({part, written.origin, written.least}, values.emplace_back());
  }
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t comma = text.find(',');
    parts.emplace_back(trim(text.substr(0, comma)));
    text.remove_prefix(comma == std::string_view::npos ? text.size() : comma + 1);
  }
  return parts;
}

}  // namespace shoal::cli
