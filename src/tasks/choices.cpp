// From the settings that a user gives, in layers, to those of a run.

#include <algorithm>
#include <filesystem>
#include <utility>

#include "tasks/run_settings.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

/// The setting's name, whether `key` has dashes or underscores. `place` begins an error.
std::string checked_name(const std::string& key, const std::string& place) {
  std::string name = key;
  std::ranges::replace(name, '_', '-');
  if (run_settings().find(name) != nullptr) return name;
  if (train_settings().find(name) != nullptr)
    fail("{}{} does not belong to a run's settings. Remove it, and pass --{}.", place, key, name);
  fail("{}there is no setting \"{}\". Use the names of the flags in `shoal train --help`.", place, key);
}

/// `value` is a path or a list of them.
Setting map_paths(const Setting& value, const std::function<fs::path(const fs::path&)>& change) {
  Paths paths;
  parse_setting({value, ""}, paths);
  for (std::string& path : paths.entries) path = change(path).string();
  return to_setting(paths);
}

}  // namespace

RunSettings RunSettings::of(const models::Preset& preset) {
  const models::Recipe& recipe = preset.recipe;
  return {.spec = preset.spec,
          .recipe = recipe,
          .trainer = {.batch = recipe.batch, .steps = recipe.steps, .epochs = recipe.epochs}};
}

Choices::Choices(const TrainOptions& options) {
  Layer direct;
  for (const auto& [key, value] : options.settings) {
    const std::string name = checked_name(key, "");
    direct[name] = {value, name == "model" ? "MODEL" : "--" + name};
  }
  add(std::move(direct));
  if (!options.config.empty()) add(layer_of(read_settings(options.config), options.config));
  if (!options.resume) return;
  const fs::path saved = options.out / "config.toml";
  if (std::error_code ignored; fs::exists(saved, ignored)) {
    add(layer_of(read_settings(saved), saved));
  } else if (!chosen_.contains("model") && !chosen_.contains("init")) {
    fail("{} holds no run to resume. Check the path, or give MODEL and --data to start one.",
         options.out.string());
  }
}

Choices::Layer Choices::layer_of(const Settings& settings, const fs::path& file) {
  Layer layer;
  const std::string place = file.string() + ": ";
  for (const auto& [key, value] : settings) {
    const std::string name = checked_name(key, place);
    const auto from_file = [&](const fs::path& path) { return file.parent_path() / path; };
    layer[name] = {run_settings().find(name)->is_path ? map_paths(value, from_file) : value, place + key};
  }
  return layer;
}

void Choices::add(Layer layer) {
  if (layer.contains("steps") && layer.contains("epochs")) {
    fail("{} and {} both give the length of training. Keep one.", layer["steps"].origin,
         layer["epochs"].origin);
  }
  if (chosen_.contains("steps")) layer.erase("epochs");
  if (chosen_.contains("epochs")) layer.erase("steps");
  if (chosen_.contains("model") && layer.contains("model") &&
      // Trained weights bring their own sizes, so there a family's name stands for any of its presets.
      (layer.contains("init")
           ? models::preset(text("model")).spec.kind !=
                 models::preset(to_string(layer["model"].value)).spec.kind
           : models::preset(text("model")).spec != models::preset(to_string(layer["model"].value)).spec)) {
    fail("{} is {}, but this run's model is {}. Train that model, or start afresh in another folder.",
         layer["model"].origin, to_string(layer["model"].value), text("model"));
  }
  chosen_.merge(layer);
}

std::string Choices::text(const std::string& name) const {
  const auto found = chosen_.find(name);
  return found == chosen_.end() ? "" : to_string(found->second.value);
}

RunSettings Choices::over(RunSettings defaults) const {
  if (chosen_.contains("steps")) defaults.trainer.epochs = 0;
  if (chosen_.contains("epochs")) defaults.trainer.steps = 0;
  for (const auto& [name, given] : chosen_)
    run_settings().find(name)->set(defaults, given.value, given.origin);
  return defaults;
}

int Choices::mesh_devices() const {
  const Mesh mesh = over({}).trainer.mesh;
  return mesh.data * mesh.tensor * mesh.pipe;
}

RunSettings settings_without_data(const Settings& given) {
  constexpr std::int64_t kImageSide = 28;
  constexpr std::int64_t kImageClasses = 10;
  constexpr std::int64_t kCharacters = 65;
  const Choices choices({.settings = given});
  const models::Preset preset = models::preset(choices.text("model"));
  RunSettings settings = choices.over(RunSettings::of(preset));
  if (!settings.spec.reads_text()) settings.spec.input = {kImageSide, kImageSide, 1};
  settings.spec.outputs = settings.spec.reads_text() ? kCharacters : kImageClasses;
  if (preset.usual_vocabulary > 0) settings.spec.outputs = preset.usual_vocabulary;
  return settings;
}

Settings to_settings(const RunSettings& settings) {
  Settings entries = run_settings().recorded(settings);
  for (auto& [name, value] : entries) {
    if (!run_settings().find(name)->is_path) continue;
    value = map_paths(value, [](const fs::path& path) {
      std::error_code unnamed;  // Such as a pipe or a pattern.
      const fs::path canonical = fs::canonical(path, unnamed);
      return unnamed ? fs::absolute(path) : canonical;
    });
  }
  return entries;
}

}  // namespace shoal::tasks
