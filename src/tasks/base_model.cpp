#include "tasks/base_model.h"

#include "io/file.h"
#include "tasks/model_set.h"

namespace shoal::tasks {

std::string checksum_as_base(const SavedModel& base) {
  detail::Checksum tokens;
  if (base.vocabulary) tokens.add_text(base.vocabulary->to_json());
  return checksum_of(tree_to_named(base.network)) + tokens.hex();
}

SavedModel load_base(const std::filesystem::path& path, const std::string& checksum, const Log& log,
                     const std::filesystem::path& moved_to) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path config = (fs::is_directory(path, ignored) ? path : path.parent_path()) / "config.toml";
  const Settings settings = fs::exists(config, ignored) ? read_settings(config) : Settings();
  if (moved_to.empty() && !settings.contains("base"))
    fail(
        "{} holds only adapters. Keep the run's config.toml beside it, whose `base` names the other weights.",
        path.string());
  const fs::path folder = moved_to.empty() ? config.parent_path() / to_string(settings.at("base")) : moved_to;
  const std::string remedy =
      fmt::format("Put the model back, or set `base` in {} to where it is now.", config.string());
  if (!fs::exists(folder, ignored))
    fail("{} holds adapters for the model in {}, which has moved or is gone. {}", path.string(),
         folder.string(), remedy);
  SavedModel base = load_one(folder, log, {.allows_adapters = false});
  if (const std::string now = checksum_as_base(base); now != checksum) {
    fail("{} holds adapters for the model in {}, which has changed: its checksum was {} and is {}. {}",
         path.string(), folder.string(), checksum, now, remedy);
  }
  base.base = fs::weakly_canonical(fs::absolute(folder));
  return base;
}

}  // namespace shoal::tasks
