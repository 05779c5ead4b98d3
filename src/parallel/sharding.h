#pragma once

#include <array>
#include <optional>
#include <vector>

#include "parallel/choices.h"
#include "parallel/grid.h"

namespace shoal::detail::parallel {

/// Which part of each variable every rank holds between steps.
///
/// A leaf belongs to the first stage that reads it, is cut there along the tensor axis, and with ZeRO once
/// more along the data axis. The optimizer's arrays follow their parameters. Scalars, and the leaves that the
/// loss assigns, are whole on every rank.
class Sharding {
 public:
  /// The order in which the axes cut.
  static constexpr std::array kOrder{kPipe, kTensor, kData};

  /// `mesh` is valid for `problem`.
  Sharding(Problem problem, const Mesh& mesh);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  [[nodiscard]] const Grid& grid() const { return grid_; }
  [[nodiscard]] const std::vector<Layer>& layers() const { return layers_; }
  [[nodiscard]] const StageOf& stages() const { return stages_; }

  /// Nothing if every stage holds it.
  [[nodiscard]] std::optional<int> owner(std::size_t variable) const;
  /// How `axis` cuts what the earlier axes have left of the variable at `rank`.
  [[nodiscard]] std::optional<Split> split(std::size_t variable, int axis, const Coordinates& rank) const;
  [[nodiscard]] std::vector<Cut> cuts(std::size_t variable, const Coordinates& rank) const;
  [[nodiscard]] Type part_type(std::size_t variable, const Coordinates& rank) const;
  /// Whether the rank's part is a first copy. Those make up the whole variable.
  [[nodiscard]] bool holds_original(std::size_t variable, const Coordinates& rank) const;

 private:
  void find_owners();
  void find_followers();

  Problem problem_;
  Mesh mesh_;
  Grid grid_;
  std::vector<Layer> layers_;
  StageOf stages_;
  // By leaf.
  std::vector<int> owners_;
  std::vector<std::optional<Split>> tensor_splits_;
  /// By variable: the leaf that it is cut like, if any.
  std::vector<std::optional<std::size_t>> models_;
};

}  // namespace shoal::detail::parallel
