#include "tasks/earlier_runs.h"

#include "io/input_files.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

std::string choice_of_columns(const Settings& settings) {
  std::string choice;
  for (const char* name :
       {"target", "task", "id", "ignore", "numeric", "categorical", "class-weights", "init"})
    choice += (settings.contains(name) ? to_string(settings.at(name)) : "") + '\n';
  return choice;
}

}  // namespace

void EarlierRuns::add(const fs::path& run) {
  if (std::error_code ignored; !fs::exists(run / "config.toml", ignored)) return;
  try {
    const std::string choice = choice_of_columns(read_settings(run / "config.toml"));
    if (!by_choice_.contains(choice))
      by_choice_.emplace(choice, load_run(run, [](const std::string& /*line*/) {}).metadata);
  } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): the trainer says what is wrong with the
                                      // folder.
  }
}

EarlierRuns EarlierRuns::of_run(const fs::path& folder) {
  EarlierRuns runs;
  runs.add(folder);
  return runs;
}

EarlierRuns EarlierRuns::of_sweep(const fs::path& folder) {
  EarlierRuns runs;
  if (!detail::is_folder(folder / "trials")) return runs;
  for (const fs::path& trial : detail::entries_of(folder / "trials")) {
    runs.add(trial);
    runs.add(trial / "fold-1");
  }
  return runs;
}

std::optional<Metadata> EarlierRuns::metadata_for(const RunSettings& settings) const {
  const auto found = by_choice_.find(choice_of_columns(to_settings(settings)));
  return found == by_choice_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace shoal::tasks
