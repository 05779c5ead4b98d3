#include "shoal/model_config.h"

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "io/json.h"

namespace shoal::models {
namespace {

using Json = nlohmann::json;

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump();
}

Setting setting_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<std::int64_t>();
  if (value.is_number()) return value.get<double>();
  if (!value.is_array()) return text_of(value);
  if (std::ranges::all_of(value, &Json::is_number_integer)) return value.get<std::vector<std::int64_t>>();
  std::vector<std::string> texts;
  for (const Json& element : value) texts.push_back(text_of(element));
  return texts;
}

Json json_of(const Setting& setting) {
  return setting == Setting(std::string())
             ? Json()
             : std::visit([](const auto& value) { return Json(value); }, setting);
}

void flatten_into(Settings& values, const std::string& prefix, const Json& object) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object()) {
      flatten_into(values, prefix + key + '.', value);
    } else {
      values[prefix + key] = setting_of(value);
    }
  }
}

}  // namespace

ModelConfig ModelConfig::from_json(std::string_view json, const std::string& name) {
  Settings values;
  flatten_into(values, "", detail::parse_object(json, name, "Download it again."));
  return {std::move(values), name};
}

std::string ModelConfig::to_json() const {
  Json object = Json::object();
  for (const auto& [key, value] : values_) {
    Json* place = &object;
    for (std::size_t begin = 0; begin <= key.size();) {
      const std::string name = key.substr(begin, key.find('.', begin) - begin);
      if (!place->is_object()) *place = Json::object();
      place = &(*place)[name];
      begin += name.size() + 1;
    }
    *place = json_of(value);
  }
  return object.dump(2) + '\n';
}

bool ModelConfig::has(const std::string& key) const {
  return values_.contains(key) && values_.at(key) != Setting(std::string());
}

ModelConfig ModelConfig::part(const std::string& key) const {
  Settings inner;
  for (const auto& [own, value] : values_) {
    if (own.starts_with(key + '.')) inner[own.substr(key.size() + 1)] = value;
  }
  return {std::move(inner), name_ + ": " + key};
}

std::int64_t ModelConfig::size(const std::string& key, std::int64_t fallback) const {
  const auto* const given = has(key) ? std::get_if<std::int64_t>(&values_.at(key)) : &fallback;
  if (given == nullptr || *given < 1 || *given > std::numeric_limits<std::int32_t>::max())
    refuse(key, "a size is a whole number from 1. Make it the model's.");
  return *given;
}

std::vector<double> ModelConfig::numbers(const std::string& key, std::vector<double> fallback) const {
  if (!has(key)) return fallback;
  std::vector<std::string> texts;
  parse_setting({to_string(values_.at(key)), name_ + ": " + key}, texts);
  std::vector<double> read;
  for (const std::string& text : texts) parse_setting({text, name_ + ": " + key}, read.emplace_back());
  return read;
}

void ModelConfig::require(const std::string& key, const std::vector<Setting>& allowed) const {
  if (!has(key) || std::ranges::count(allowed, json_of(values_.at(key)), json_of) > 0) return;
  refuse(key, fmt::format("Shoal has only {}. Use a model with that.",
                          detail::join(allowed, [](const Setting& value) { return json_of(value).dump(); })));
}

void ModelConfig::refuse(const std::string& key, std::string_view cause) const {
  const Json value = has(key) ? json_of(values_.at(key)) : Json();
  detail::fail("{}: {} is {}, and {}", name_, key, value.dump(-1, ' ', true).substr(0, 100), cause);
}

}  // namespace shoal::models
