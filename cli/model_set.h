#pragma once

// The trained models that a command is given: runs, the best trials of sweeps, and folders of versions.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "built_in.h"
#include "commands.h"
#include "shoal/ensemble.h"

namespace shoal::cli {

struct ModelFolders {
  explicit ModelFolders(const ModelArguments& arguments);

  /// Differs once any of them has other final weights. Nothing while one is being trained.
  [[nodiscard]] std::optional<std::string> stamp() const;

  std::vector<std::filesystem::path> runs;
  /// The name of the numbered subfolder, if the only folder has such.
  std::optional<std::int64_t> version;
};

struct NamedModel {
  std::string name;
  BuiltIn model;
};
using ModelSet = std::vector<NamedModel>;

ModelSet load_models(const ModelFolders& folders);
/// Throws for a model of text.
std::vector<serve::Member> members_of(const ModelSet& models);
/// One model, with no flag that asks for an ensemble or a cluster.
bool is_alone(const ModelSet& models, const ModelArguments& arguments);
serve::EnsembleOptions ensemble_options(const ModelArguments& arguments, const std::vector<Device>& devices,
                                        const WaitLimit& wait);

flow::ClusterSpec cluster_of(const std::string& file_or_json);

}  // namespace shoal::cli
