// Reading the bodies of requests.

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include "base/text.h"
#include "data/tabular/plan.h"
#include "serve/encoded_images.h"
#include "serve/json_values.h"
#include "serve/messages.h"

namespace shoal::detail {
namespace {

using Json = nlohmann::json;
using Cells = std::map<std::string, std::string>;

/// A short row of a table may become thousands of features.
constexpr std::size_t kMostRows = 10'000;

/// TensorFlow Serving's JSON also has the numbers NaN, Infinity and -Infinity. They pass through the parser
/// as texts that start with this, which no column's text does.
constexpr std::string_view kNonFiniteMark = "\uFFFF";

void restore_non_finite(Json& value) {
  if (value.is_structured()) std::ranges::for_each(value, restore_non_finite);
  if (!value.is_string() || !value.get_ref<const std::string&>().starts_with(kNonFiniteMark)) return;
  const std::string word = value.get<std::string>().substr(kNonFiniteMark.size());
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  value = word == "Infinity" ? kInfinity : word == "-Infinity" ? -kInfinity : std::nan("");
}

Json parse_with_non_finite(std::string_view body, std::string_view remedy) {
  if (body.find("NaN") == std::string_view::npos && body.find("Infinity") == std::string_view::npos)
    return parse_object(body, "the request", remedy);
  std::string marked;
  bool is_quoted = false;
  while (!body.empty()) {
    std::size_t length = is_quoted && body.front() == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"})
      length = !is_quoted && body.starts_with(word) ? word.size() : length;
    const std::string_view unit = body.substr(0, length);
    marked += !is_quoted && length > 1 ? fmt::format("\"{}{}\"", kNonFiniteMark, unit) : unit;
    is_quoted = is_quoted != (unit == "\"");
    body.remove_prefix(unit.size());
  }
  Json message = parse_object(marked, "the request", remedy);
  restore_non_finite(message);
  return message;
}

void check_row_count(const Json& list, std::string_view name) {
  if (!list.is_array() || list.empty())
    fail("{} is {}. Send a list with one entry for each row.", name, kind_of(list));
  if (list.size() > kMostRows)
    fail("{} has {} rows. Send at most {} at a time.", name, list.size(), kMostRows);
}

/// Appends examples to the bytes of a request, checking each number.
class ExampleReader {
 public:
  ExampleReader(const serve::Signature& signature, PredictRequest& request)
      : inputs_(signature.inputs), stored_(signature.dtype), request_(request), images_(signature) {
    if (inputs_.empty()) inputs_.push_back({"inputs", signature.dtype, signature.shape});
  }

  void read_rows(const Json& instances) {
    check_row_count(instances, "\"instances\"");
    for (const Json& instance : instances) {
      for (const serve::NamedInput& input : inputs_) read(part_for(input, instance), input);
      ++request_.rows;
    }
  }

  void read_columns(const Json& columns) {
    const std::size_t rows = part_for(inputs_.front(), columns).size();
    for (const serve::NamedInput& input : inputs_) {
      const Json& column = part_for(input, columns);
      check_row_count(column, quote(input.name));
      if (column.size() != rows)
        fail("{} has {} rows, but others have {}. Make them equally long.", quote(input.name), column.size(),
             rows);
    }
    for (; std::cmp_less(request_.rows, rows); ++request_.rows) {
      for (const serve::NamedInput& input : inputs_) read(part_for(input, columns)[request_.rows], input);
    }
  }

 private:
  /// A model's only input needs no name. The result lies within `given`, so that cannot be a temporary.
  const Json& part_for(const serve::NamedInput& input, Json&& given) const = delete;
  [[nodiscard]] const Json& part_for(const serve::NamedInput& input, const Json& given) const {
    if ((!given.is_object() || is_file(given)) && inputs_.size() == 1) return given;
    if (given.is_object() && given.size() == inputs_.size() && given.contains(input.name))
      return given[input.name];
    const std::string names = join(inputs_, [](const serve::NamedInput& own) { return quote(own.name); });
    if (inputs_.size() == 1)
      fail("the model has one input, named {}. Send lists of numbers, alone or under that name.", names);
    fail("the model has the inputs {}. Send an object with exactly those.", names);
  }

  /// TensorFlow Serving's form for bytes.
  static bool is_file(const Json& value) {
    return value.is_object() && value.size() == 1 && value.contains("b64") && value["b64"].is_string();
  }

  void read(const Json& example, const serve::NamedInput& input) {
    if (is_file(example))
      return images_.append(example["b64"].get_ref<const std::string&>(), request_.rows, request_.bytes);
    Shape shape;
    for (const Json* part = &example; part->is_array(); part = &part->front()) {
      shape.push_back(static_cast<std::int64_t>(part->size()));
      if (part->empty()) break;
    }
    // The shape itself will do, with or without its last axes of 1, and so will a flat list.
    Shape padded = shape;
    padded.resize(std::max(shape.size(), input.shape.size()), 1);
    if (padded != input.shape && shape != Shape{element_count(input.shape)}) {
      fail("row {} has the shape {}, but the model takes {}. Send that shape, or a flat list of {} numbers.",
           request_.rows, to_string(shape), to_string(input.shape), element_count(input.shape));
    }
    read_nested(example, shape, input.dtype);
  }

  void read_nested(const Json& value, std::span<const std::int64_t> shape, DType dtype) {
    if (shape.empty()) return read_number(value, dtype);
    if (!value.is_array() || std::cmp_not_equal(value.size(), shape.front()))
      fail("row {} has {} where its other lists have {} entries. Make them equally long.", request_.rows,
           kind_of(value), shape.front());
    for (const Json& part : value) read_nested(part, shape.subspan(1), dtype);
  }

  void read_number(const Json& value, DType dtype) {
    const bool is_flag = dtype == DType::boolean && value.is_boolean();
    if (!value.is_number() && !is_flag)
      fail("row {} has {} where a number belongs.", request_.rows, kind_of(value));
    const double number = is_flag ? static_cast<double>(value.get<bool>()) : value.get<double>();
    const auto [lowest, highest] = range_of(dtype);
    if (is_floating(dtype) ? std::isfinite(number) && (number < lowest || number > highest)
                           : !(number >= lowest && number <= highest && number == std::floor(number))) {
      fail(
          "row {} has {}, but the model takes {}numbers from {} to {}. Send the values as training read "
          "them, unscaled.",
          request_.rows, number, is_floating(dtype) ? "" : "whole ", lowest, highest);
    }
    if (stored_ == DType::u8) return append(static_cast<std::uint8_t>(number));
    if (stored_ == DType::i32) return append(static_cast<std::int32_t>(number));
    stored_ == DType::f32 ? append(static_cast<float>(number)) : append(number);
  }

  /// A double holds the integers up to 2^53 exactly.
  static std::pair<double, double> range_of(DType dtype) {
    switch (dtype) {
      case DType::boolean:
        return {0, 1};
      case DType::u8:
        return {0, 0xFF};
      case DType::u32:
        return {0, 0xFFFF'FFFF};
      case DType::i32:
        return {-0x1p31, 0x1p31 - 1};
      case DType::i64:
        return {1 - 0x1p53, 0x1p53 - 1};
      case DType::f16:
        return {-65504, 65504};
      case DType::f64:
        return {std::numeric_limits<double>::lowest(), std::numeric_limits<double>::max()};
      default:
        return {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max()};
    }
  }

  void append(auto element) {
    for (const std::byte byte : std::as_bytes(std::span(&element, 1))) request_.bytes.push_back(byte);
  }

  std::vector<serve::NamedInput> inputs_;
  DType stored_;
  PredictRequest& request_;
  EncodedImages images_;
};

/// The plan's column of that name, or null if it reads none.
const ColumnPlan* column_in(const TablePlan& plan, const std::string& name) {
  if (const auto exact = std::ranges::find(plan.columns, name, &ColumnPlan::name);
      exact != plan.columns.end())
    return &*exact;
  const std::string folded = fold_text(name);
  auto found = std::ranges::find(plan.columns, folded, &ColumnPlan::name);
  if (found == plan.columns.end())
    found = std::ranges::find(plan.columns, without_spaces(name),
                              [](const ColumnPlan& known) { return without_spaces(known.name); });
  return found == plan.columns.end() || found->has_twin ? nullptr : &*found;
}

/// A text is written as in the model's table, and a number as in JSON.
std::string cell_of(const Json& value, std::size_t row, const ColumnPlan& column) {
  if (value.is_structured())
    fail("row {}: column {} is {}. Send a number, a text, or null if it is missing.", row, quote(column.name),
         kind_of(value));
  if (value.is_number_float() && !std::isfinite(value.get<double>()))
    return std::isnan(value.get<double>()) ? "" : fmt::format("{}", value.get<double>());
  if (!value.is_string()) return value.is_null() ? "" : value.dump();
  return Categories::name_of(trim_cell(value.get_ref<const std::string&>()),
                             column.notation.decimal_or_point());
}

std::vector<Cells> rows_of(const Json& instances, const TablePlan& plan) {
  check_row_count(instances, "\"instances\"");
  std::vector<Cells> rows(instances.size());
  std::map<std::string, const ColumnPlan*> columns;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (!instances[row].is_object())
      fail("row {} is {}, but the model reads a table. Send an object with a value for each column.", row,
           kind_of(instances[row]));
    for (const auto& [name, value] : instances[row].items()) {
      auto [known, is_new] = columns.try_emplace(name);
      if (is_new) known->second = column_in(plan, name);
      if (known->second != nullptr) rows[row][known->second->name] = cell_of(value, row, *known->second);
    }
  }
  return rows;
}

std::vector<Cells> rows_of_columns(const Json& columns, const TablePlan& plan) {
  if (!columns.is_object() || columns.empty())
    fail(R"("inputs" is {}, but the model reads a table. Send an object with a list for each column.)",
         kind_of(columns));
  std::vector<Cells> rows;
  for (const auto& [column, values] : columns.items()) {
    check_row_count(values, "column " + quote(column));
    if (!rows.empty() && values.size() != rows.size())
      fail("column {} has {} rows, but others have {}. Make them equally long.", quote(column), values.size(),
           rows.size());
    rows.resize(values.size());
    // Each row gets a copy of the name, so other columns would take memory without bound.
    const ColumnPlan* known = column_in(plan, column);
    for (std::size_t row = 0; row < rows.size() && known != nullptr; ++row)
      rows[row][known->name] = cell_of(values[row], row, *known);
  }
  return rows;
}

}  // namespace

PredictRequest read_predict_request(std::string_view body, const serve::Signature& signature) {
  constexpr const char* kForms = R"(Send {"instances": [ROW, ...]} or {"inputs": ...}.)";
  const Json message = parse_with_non_finite(body, kForms);
  PredictRequest request{.by_rows = message.contains("instances")};
  if (request.by_rows == message.contains("inputs"))
    fail(R"(the request has {} "instances" {} "inputs". {})", request.by_rows ? "both" : "neither",
         request.by_rows ? "and" : "nor", kForms);
  const Json unnamed = "";
  if (const Json name = message.value("signature_name", unnamed);
      name != unnamed && name != "serving_default")
    fail(R"("signature_name" is {}. The model has only "serving_default".)", kind_of(name));
  const Json& given = message[request.by_rows ? "instances" : "inputs"];
  if (signature.table) {
    const Array features =
        signature.table->features(request.by_rows ? rows_of(given, signature.table->plan())
                                                  : rows_of_columns(given, signature.table->plan()),
                                  &request.warnings);
    request.rows = features.shape(0);
    request.bytes.resize(features.nbytes());
    features.read(features.dtype(), request.bytes);
    return request;
  }
  ExampleReader reader(signature, request);
  request.by_rows ? reader.read_rows(given) : reader.read_columns(given);
  return request;
}

}  // namespace shoal::detail
