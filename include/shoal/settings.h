#pragma once

// Settings by name. A table ties each name to a field of a struct of options. From its rows come the
// command's flags and help, the keys of TOML files, Python's keywords, and what a resume compares.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/named_enum.h"
#include "shoal/paths.h"

namespace shoal {

using Setting = std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>,
                             std::vector<std::string>>;
using Settings = std::map<std::string, Setting>;

/// The value as on a command line: no quotes, and commas between the elements of a list.
std::string to_string(const Setting& setting);

/// Reads a TOML file of plain `key = value` lines, such as a run's config.toml.
Settings read_settings(const std::filesystem::path& file);

/// Written as "1000000", "512MiB" or "1.5GB".
struct ByteCount {
  std::int64_t bytes = 0;

  /// "1.5 GiB".
  [[nodiscard]] std::string rounded() const;
  /// "1536MiB", which reads back as the same count.
  [[nodiscard]] std::string exact() const;
};

/// Bytes per second, written as "10Gbit" or "25GB".
struct ByteRate {
  std::int64_t bytes = 0;
};

/// A value that a user gave.
struct GivenSetting {
  Setting value;
  /// Where it was given, for errors: "--batch", or "run.toml: batch".
  std::string origin;
  /// The smallest number allowed.
  int least = 0;
};

// `parse_setting` reads a field from a value of its own type or from text, and throws InvalidArgument if that
// will not do. `to_setting` is its inverse. Overload both to use another type in a table.

void parse_setting(const GivenSetting& given, bool& field);
void parse_setting(const GivenSetting& given, int& field);
void parse_setting(const GivenSetting& given, std::int64_t& field);
void parse_setting(const GivenSetting& given, std::uint64_t& field);
void parse_setting(const GivenSetting& given, double& field);
void parse_setting(const GivenSetting& given, std::string& field);
void parse_setting(const GivenSetting& given, std::filesystem::path& field);
void parse_setting(const GivenSetting& given, std::vector<std::int64_t>& field);
void parse_setting(const GivenSetting& given, std::vector<std::string>& field);
/// A text is one path, whatever commas it has.
void parse_setting(const GivenSetting& given, Paths& field);
void parse_setting(const GivenSetting& given, ByteCount& field);
void parse_setting(const GivenSetting& given, ByteRate& field);
template <class Enum>
void parse_setting(const GivenSetting& given, NamedEnum<Enum>& field) {
  field = static_cast<Enum>(EnumNames{given.origin, names_of(Enum{}).names}.index_of(to_string(given.value)));
}
template <class Field>
void parse_setting(const GivenSetting& given, std::optional<Field>& field) {
  parse_setting(given, field.emplace());
}

inline Setting to_setting(const Setting& field) { return field; }
Setting to_setting(const std::string& field);
Setting to_setting(const std::filesystem::path& field);
inline Setting to_setting(const std::vector<std::string>& field) { return field; }
Setting to_setting(const Paths& field);
/// Text if it is too large for TOML's integers, which are signed.
Setting to_setting(std::uint64_t field);
template <class Field>
  requires(std::is_signed_v<Field> || std::is_same_v<Field, bool>)
Setting to_setting(Field field) {
  return field;
}
Setting to_setting(ByteCount field);
Setting to_setting(ByteRate field);
template <class Enum>
Setting to_setting(const NamedEnum<Enum>& field) {
  return field.name();
}
template <class Field>
Setting to_setting(const std::optional<Field>& field) {
  return field ? to_setting(*field) : std::string();
}

/// What a run folder keeps of a setting.
enum class SettingRole : std::uint8_t {
  /// It goes into config.toml, and a resume reports a change.
  recorded,
  /// It also decides what the run computes, so a resume refuses a change.
  identity,
  /// It concerns one start of the program, and is kept nowhere.
  invocation,
};

struct SettingTraits {
  /// The smallest number allowed. Where that is positive, a field that holds 0 counts as not set.
  int least = 0;
  SettingRole role = SettingRole::recorded;
  /// Whether `shoal bench` and `shoal plan` take it too.
  bool changes_step_time = false;
  /// Another setting, followed by those of its values under which this one has an effect.
  std::vector<std::string> only_with{};
  /// A path, which in a file of settings is relative to that file.
  bool is_path = false;
  /// On the command line it needs no flag.
  bool is_positional = false;
  bool is_required = false;
  /// The default in words. It is taken from the struct unless it is given.
  std::string default_text{};
};

/// A row of a table, without its field.
struct SettingInfo : SettingTraits {
  /// As in "--log-every", which is `log_every` in Python.
  std::string name;
  /// Stands for the value in the help. A switch has none, and that of a list ends in ",...".
  std::string placeholder;
  std::string help;
  /// The heading under which the help lists it.
  std::string group;
  bool is_switch = false;
  /// Whether its flag gives one whole element of a list each time, as for Paths.
  bool is_repeatable = false;

  /// The help, followed by the default if there is one.
  [[nodiscard]] std::string description() const;
  /// Whether a field that holds `value` leaves the choice open.
  [[nodiscard]] bool is_unset(const Setting& value) const;
  /// Throws InvalidArgument if `value` is a number below `least`.
  void check_range(const Setting& value) const;
};

/// The settings of a struct of options, in the order of their help.
///
///     SettingsTable<LocalOptions>().add("local-steps", "H", &LocalOptions::steps, "Steps between averages");
template <class Options>
class SettingsTable {
 public:
  struct Row : SettingInfo {
    std::function<void(Options& options, const GivenSetting& given)> parse;
    std::function<Setting(const Options& options)> get;

    void set(Options& options, Setting value, std::string origin) const {
      parse(options, {std::move(value), std::move(origin), least});
    }
  };

  /// Starts a heading for the rows that follow.
  SettingsTable& group(const char* heading) {
    group_ = heading;
    return *this;
  }

  template <class Field>
  SettingsTable& add(const char* name, const char* placeholder, Field Options::* field, const char* help,
                     SettingTraits traits = {}) {
    Row row{{std::move(traits), name, placeholder, help, group_, std::is_same_v<Field, bool>,
             std::is_same_v<Field, Paths>},
            [field](Options& options, const GivenSetting& given) { parse_setting(given, options.*field); },
            [field](const Options& options) { return to_setting(options.*field); }};
    if (const Setting value = row.get(Options());
        row.default_text.empty() && !row.is_switch && !row.is_unset(value))
      row.default_text = to_string(value);
    return add(std::move(row));
  }

  /// A row takes the place of an earlier one of its name.
  SettingsTable& add(Row row) {
    const auto earlier = std::ranges::find(rows_, row.name, &Row::name);
    (earlier == rows_.end() ? rows_.emplace_back() : *earlier) = std::move(row);
    return *this;
  }

  /// Adds the rows of a part of the options. `adapt` may change a row, or return false to leave it out.
  template <class Part>
  SettingsTable& include(const SettingsTable<Part>& table, Part Options::* part,
                         const std::function<bool(SettingInfo&)>& adapt = {}) {
    for (const auto& inner : table.rows()) {
      Row row{static_cast<const SettingInfo&>(inner),
              [part, parse = inner.parse](Options& options, const GivenSetting& given) {
                parse(options.*part, given);
              },
              [part, get = inner.get](const Options& options) { return get(options.*part); }};
      if (row.group.empty()) row.group = group_;
      if (!adapt || adapt(row)) add(std::move(row));
    }
    return *this;
  }

  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  /// Null if there is none of that name.
  [[nodiscard]] const Row* find(std::string_view name) const {
    const auto found = std::ranges::find(rows_, name, &Row::name);
    return found == rows_.end() ? nullptr : &*found;
  }

  /// Whether the other settings leave `row` any effect.
  [[nodiscard]] bool applies(const Row& row, const Options& options) const {
    const std::vector<std::string>& condition = row.only_with;
    return condition.empty() ||
           std::find(condition.begin() + 1, condition.end(),
                     to_string(find(condition.front())->get(options))) != condition.end();
  }

  /// What config.toml holds for `options`.
  [[nodiscard]] Settings recorded(const Options& options) const {
    Settings settings;
    for (const Row& row : rows_) {
      Setting value = row.get(options);
      if (row.role != SettingRole::invocation && !row.is_unset(value)) settings[row.name] = std::move(value);
    }
    return settings;
  }

 private:
  std::vector<Row> rows_;
  std::string group_;
};

}  // namespace shoal
