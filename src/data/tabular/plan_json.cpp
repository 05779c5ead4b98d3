// The stored form of a TablePlan. Version 2 adds keys to version 1, and a plan that needs none of them is
// written as version 1: so one that was read from a release's run keeps its text, which a resume compares.

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "data/tabular/plan.h"

namespace shoal::detail {
namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr int kNewestPlan = 2;
constexpr int kDeepestPlan = 4;
constexpr std::array<std::string_view, 4> kKindNames{"number", "category", "date", "clock"};
constexpr std::array<std::string_view, 4> kDateOrderNames{"", "dmy", "mdy", "ymd"};

[[noreturn]] void damaged_plan() {
  fail<DataLoss>("the model's preparation of tables is damaged. Restore the model from a copy.");
}

template <class Enum>
Enum enum_from(std::span<const std::string_view> names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) damaged_plan();
  return static_cast<Enum>(found - names.begin());
}

class PlanWriter {
 public:
  explicit PlanWriter(WithNotation with_notation) : with_notation_(with_notation == WithNotation::yes) {}

  Json write(const TablePlan& plan) {
    Json json{{"columns", Json::array()},
              {"target", write(plan.target)},
              {"commonest_class", plan.commonest_class},
              {"class_weights", plan.class_weights},
              {"id", plan.id}};
    for (const ColumnPlan& column : plan.columns) json["columns"].push_back(write(column));
    add_newer(json, "encoding", plan.encoding, with_notation_ && !plan.encoding.empty());
    add_newer(json, "numbered_columns", plan.numbered_columns, with_notation_ && plan.numbered_columns > 0);
    json["version"] = version_;
    return json;
  }

 private:
  Json write(const ColumnPlan& column) {
    Json json{{"name", column.name},
              {"kind", kKindNames[static_cast<std::size_t>(column.kind)]},
              {"flags_missing", column.flags_missing}};
    if (column.kind == ColumnPlan::Kind::category) {
      json["categories"] = column.categories.names();
    } else {
      json["mean"] = column.mean;
      json["deviation"] = column.deviation;
    }
    if (column.kind == ColumnPlan::Kind::date) json["has_time"] = column.has_time;
    add_newer(json, "range", std::array{column.lowest, column.highest}, std::isfinite(column.lowest));
    add_newer(json, "embedded", true, column.is_embedded);
    add_newer(json, "has_twin", true, column.has_twin);
    if (!with_notation_) return json;
    const auto& [decimal, date_order, markers] = column.notation;
    add_newer(json, "decimal", std::string{decimal}, decimal != 0);
    add_newer(json, "date_order", kDateOrderNames[static_cast<std::size_t>(date_order)],
              date_order != data::DateOrder::unknown);
    add_newer(json, "missing", markers.missing(), !markers.missing().empty());
    add_newer(json, "not_missing", markers.not_missing(), !markers.not_missing().empty());
    return json;
  }

  void add_newer(Json& json, const char* key, Json value, bool is_needed) {
    if (!is_needed) return;
    json[key] = std::move(value);
    version_ = kNewestPlan;
  }

  bool with_notation_;
  int version_ = 1;
};

ColumnPlan column_from_json(const Json& json) {
  const std::string decimal = json.value("decimal", "");
  ColumnPlan column{.name = json.at("name").get<std::string>(),
                    .kind = enum_from<ColumnPlan::Kind>(kKindNames, json.at("kind").get<std::string>()),
                    .mean = json.value("mean", 0.0),
                    .deviation = json.value("deviation", 1.0),
                    .categories = Categories(json.value("categories", Names())),
                    .flags_missing = json.at("flags_missing").get<bool>(),
                    .has_time = json.value("has_time", false),
                    .is_embedded = json.value("embedded", false),
                    .has_twin = json.value("has_twin", false),
                    .notation = {decimal.empty() ? '\0' : decimal.front(),
                                 enum_from<data::DateOrder>(kDateOrderNames, json.value("date_order", "")),
                                 {json.value("missing", Names()), json.value("not_missing", Names())}}};
  if (json.contains("range"))
    std::tie(column.lowest, column.highest) = json["range"].get<std::pair<double, double>>();
  if (!(column.deviation > 0) || column.lowest > column.highest ||
      (!decimal.empty() && decimal != "." && decimal != ",") ||
      (column.is_embedded && column.kind != ColumnPlan::Kind::category)) {
    damaged_plan();
  }
  return column;
}

}  // namespace

std::string plan_json(const TablePlan& plan, WithNotation with_notation) {
  try {
    return PlanWriter(with_notation).write(plan).dump();
  } catch (const Json::type_error&) {
    fail("a marker of missing values is not valid UTF-8. Type it in that encoding.");
  }
}

TablePlan plan_from_json(std::string_view text) {
  TablePlan plan;
  try {
    const Json json = Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      if (depth > kDeepestPlan) damaged_plan();
      return true;
    });
    if (json.at("version") != 1 && json.at("version") != kNewestPlan) {
      fail(
          "the model's preparation of tables has version {}, and this Shoal reads up to version {}. Use a "
          "newer Shoal.",
          json.at("version").dump(), kNewestPlan);
    }
    for (const Json& column : json.at("columns")) plan.columns.push_back(column_from_json(column));
    plan.target = column_from_json(json.at("target"));
    if (!json.at("commonest_class").is_number_unsigned() ||
        !json.value("numbered_columns", Json(0U)).is_number_unsigned())
      damaged_plan();
    json.at("commonest_class").get_to(plan.commonest_class);
    json.at("class_weights").get_to(plan.class_weights);
    json.at("id").get_to(plan.id);
    plan.encoding = json.value("encoding", "");
    plan.numbered_columns = json.value("numbered_columns", std::int64_t{0});
  } catch (const Json::exception&) {
    damaged_plan();
  }
  const std::size_t classes = plan.target.categories.names().size();
  if (plan.columns.empty() || (!plan.classifies() && plan.target.kind != ColumnPlan::Kind::number) ||
      plan.classifies() != (classes > 0) ||
      static_cast<std::size_t>(plan.commonest_class) >= std::max<std::size_t>(classes, 1) ||
      (!plan.class_weights.empty() && plan.class_weights.size() != classes)) {
    damaged_plan();
  }
  return plan;
}

}  // namespace shoal::detail
