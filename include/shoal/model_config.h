#pragma once

// A model's settings as Hugging Face's config.json has them, for the families that read such files.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/settings.h"

namespace shoal::models {

/// A JSON object as flat settings: {"rope": {"factor": 8}} has the key "rope.factor". A null is an empty
/// text, and a list of anything but integers is a list of texts. Every error names the file and the key.
class ModelConfig {
 public:
  /// `name` is for errors.
  ModelConfig(Settings values, std::string name) : values_(std::move(values)), name_(std::move(name)) {}
  static ModelConfig from_json(std::string_view json, const std::string& name);

  [[nodiscard]] const Settings& values() const { return values_; }
  [[nodiscard]] std::string to_json() const;

  /// Whether the key is there, and not null.
  [[nodiscard]] bool has(const std::string& key) const;
  /// Those inside the object at `key`, by the rest of their keys.
  [[nodiscard]] ModelConfig part(const std::string& key) const;

  /// Any type that `parse_setting` reads.
  template <class Value>
  [[nodiscard]] Value get(const std::string& key, Value fallback) const {
    if (has(key)) parse_setting({values_.at(key), name_ + ": " + key}, fallback);
    return fallback;
  }
  /// A positive integer. Without a `fallback`, it has to be there.
  [[nodiscard]] std::int64_t size(const std::string& key, std::int64_t fallback = 0) const;
  [[nodiscard]] std::vector<double> numbers(const std::string& key, std::vector<double> fallback) const;

  /// Throws if the key has a value other than these, which are what the family computes.
  void require(const std::string& key, const std::vector<Setting>& allowed) const;
  /// Throws InvalidArgument: "config.json: KEY is VALUE, and CAUSE".
  [[noreturn]] void refuse(const std::string& key, std::string_view cause) const;

 private:
  Settings values_;
  std::string name_;
};

}  // namespace shoal::models
