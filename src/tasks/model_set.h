#pragma once

// The trained models that a task is given: runs, the best trials of sweeps, and folders of versions.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tasks/data_kind.h"

namespace shoal::tasks {

struct ModelFolders {
  explicit ModelFolders(const ModelChoice& choice);

  /// Differs once any of them has other final weights. Nothing while one is being trained.
  [[nodiscard]] std::optional<std::string> stamp() const;

  std::vector<std::filesystem::path> runs;
  /// The name of the numbered subfolder, if the only folder has such.
  std::optional<std::int64_t> version;
};

struct NamedModel {
  std::string name;
  SavedModel model;
};
using ModelSet = std::vector<NamedModel>;

struct Loading {
  /// For a run with adapters: where its base is, if not where its config.toml says.
  std::filesystem::path base{};
  /// False for a base, so that no run is its own.
  bool allows_adapters = true;
};
/// One of `ModelFolders::runs`. Matrices that are stored in 16 bits stay so.
SavedModel load_one(const std::filesystem::path& path, const Log& log, const Loading& loading = {});
/// The same for what a user names; see `SavedModel::load`.
SavedModel load_named(const std::filesystem::path& path, const Log& log);
ModelSet load_models(const ModelFolders& folders, const Log& log);
/// Throws for a model of text.
std::vector<serve::Member> members_of(const ModelSet& models);
/// One model, with no flag that asks for an ensemble or a cluster.
bool is_alone(const ModelSet& models, const ModelChoice& choice);
serve::EnsembleOptions ensemble_options(const ModelChoice& choice, const std::vector<Device>& devices,
                                        const WaitLimit& wait, const Log& log);

}  // namespace shoal::tasks
