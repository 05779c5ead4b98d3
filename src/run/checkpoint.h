#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/run.h"

namespace shoal::detail {

/// What early stopping has seen.
struct BestWeights {
  /// Empty until the first validation.
  NamedArrays arrays{};
  /// The figure that is followed, negated if more of it is better.
  double loss = 0;
  std::int64_t step = 0;
  /// The last step that was validated.
  std::int64_t validated = 0;
};

/// All that a run needs to go on. Nothing in it depends on the devices, and only `workers` on the processes.
struct Checkpoint {
  /// Steps done.
  std::int64_t step = 0;
  Weights model{};
  NamedArrays optimizer{};
  /// What must be the same on a resume besides the model's metadata, such as "batch".
  Metadata identity{};
  /// `Device::description` of the writer.
  std::string processor{};
  BestWeights best{};
  /// What the strategy remembers: for all workers, and for each, if they have state of their own.
  NamedArrays strategy{};
  std::vector<NamedArrays> workers{};
  /// Where a dataset stands, if the run reads one. A source's place follows from the step.
  std::string stream{};

  /// All that are defined, in an order that follows from their names.
  [[nodiscard]] std::vector<Array*> arrays();
};

/// As it is stored. `origin` is for errors.
Weights to_weights(const Checkpoint& checkpoint);
Checkpoint to_checkpoint(Weights content, const std::string& origin);

/// A folder of checkpoints, one file each. It need not exist before the first save.
class CheckpointStore {
 public:
  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] std::optional<std::int64_t> newest_step(std::int64_t before = INT64_MAX) const;

  /// Once the new file is on disk, removes all others but the newest and a finished run's. The weights with
  /// the paths `fixed` never change, so they go once into a file of their own.
  void save(Checkpoint checkpoint, const std::vector<std::string>& fixed);

  /// The last step of a finished run that is being extended.
  [[nodiscard]] std::optional<std::int64_t> finished_step() const;
  void set_finished_step(std::optional<std::int64_t> step) const;

  /// The newest one that is intact, with a warning for each that is not. Throws DataLoss if all are damaged.
  /// Its arrays are deferred. If the file of the fixed weights is damaged or gone, and `spare` has the very
  /// same weights, it writes that file anew.
  [[nodiscard]] std::optional<Checkpoint> load(const Log& log, const NamedArrays& spare = {}) const;

  /// Renames the files past `step`, which are of no use, so that they never count as the newest.
  void set_aside_after(std::int64_t step) const;
  /// Removes all its files, oldest first.
  void clear() const;

 private:
  void remove_old_files() const;
  /// With their steps, newest first.
  [[nodiscard]] std::vector<std::pair<std::int64_t, std::filesystem::path>> files() const;

  std::filesystem::path folder_;
  /// The digest of the fixed weights, once this object has saved them.
  std::string fixed_digest_;
};

}  // namespace shoal::detail
