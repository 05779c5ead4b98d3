#pragma once

// What a run of `train` takes as settings, and writes to config.toml.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/fail.h"
#include "shoal/detail/wording.h"
#include "shoal/tasks.h"

namespace shoal::tasks {

using detail::count_of;
using detail::fail;

/// The settings that only tables have a use for. What is empty is left to the reader.
struct TableSettings {
  std::string target{}, task{}, id{};
  std::vector<std::string> ignore{}, numeric{}, categorical{}, class_weights{};
  TableSpelling spelling{};
};

/// How the data is read, and which examples validate.
struct ReadingSettings {
  Paths validation_data{};
  std::optional<double> validation_share{};
  std::optional<std::uint64_t> validation_seed{};
  std::string fold{}, image_size{};
  bool skip_bad_images = false;
  TableSettings table{};
};

enum class Precision : std::uint8_t { f32, bf16 };
const EnumNames& names_of(Precision);

struct RunSettings {
  std::string model{};
  Paths data{};
  std::string init{}, base{};
  ReadingSettings reading{};
  std::vector<std::string> augment{};
  std::int64_t classes = 0;
  models::Spec spec{};
  /// Its batch and its length are not used: those are the trainer's.
  models::Recipe recipe{};
  NamedEnum<Precision> dtype = Precision::f32;
  /// Whether the planner chooses the trainer's mesh.
  bool plans_mesh = false;
  TrainerOptions trainer{};
  /// No setting: see EarlierRuns.
  std::optional<Metadata> earlier{};

  static RunSettings of(const models::Preset& preset);
};

inline constexpr const char* kSkipBadImagesHelp = "Count and pass over image files that cannot be decoded";

const SettingsTable<TableSpelling>& spelling_settings();
const SettingsTable<TableSettings>& table_settings();
const SettingsTable<ReadingSettings>& reading_settings();
const SettingsTable<RunSettings>& run_settings();

/// The user's choices: those given directly over a config file, and both over the run that is resumed.
class Choices {
 public:
  explicit Choices(const TrainOptions& options);
  /// As if `file` held them.
  Choices(const Settings& settings, const std::filesystem::path& file) { add(layer_of(settings, file)); }

  /// Empty if it was not chosen.
  [[nodiscard]] std::string text(const std::string& name) const;
  /// `defaults` with the choices in place.
  [[nodiscard]] RunSettings over(RunSettings defaults) const;
  /// How many devices the chosen mesh has. 0 if it takes what is there.
  [[nodiscard]] int mesh_devices() const;

 private:
  using Layer = std::map<std::string, GivenSetting>;

  static Layer layer_of(const Settings& settings, const std::filesystem::path& file);
  /// Fills in what is not chosen yet.
  void add(Layer layer);

  Layer chosen_;
};

/// For a model without data, which has the sizes of Fashion-MNIST or of English characters.
RunSettings settings_without_data(const Settings& given);

/// For config.toml, with absolute paths.
Settings to_settings(const RunSettings& settings);

}  // namespace shoal::tasks
