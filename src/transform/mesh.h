#pragma once

// One program on a grid of devices. A pmap gives the grid its first axis, and each level of pmaps inside
// it one more.

#include <vector>

#include "base/function_ref.h"
#include "ops/op.h"
#include "runtime/program.h"

namespace shoal::detail {

class MeshProgram {
 public:
  /// `body` is what one instance computes. Takes as many of `available` as the mesh has places.
  MeshProgram(const Graph& body, const MapAxis& axis, const std::vector<Device>& available,
              const Mask& donated);

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(devices_.size()); }
  /// How many consecutive ranks serve one instance. They get equal inputs and give equal outputs.
  [[nodiscard]] int ranks_per_instance() const { return ranks() / static_cast<int>(mesh_.front()); }
  [[nodiscard]] DeviceImpl& device(int rank) const { return devices_[rank].impl(); }

  /// Calls `run` for every rank at the same time, and rethrows the exception that came first.
  void launch(const WaitLimit& wait, FunctionRef<void(int rank, const RunContext&)> run) const;

 private:
  Shape mesh_;
  Program program_;
  std::vector<Device> devices_;
  std::vector<Team> teams_;
  /// The threads of every rank but the first, which is the caller.
  std::vector<Worker*> workers_;
};

/// The same function with vmap in place of pmap, for a program whose devices are all busy.
GraphPtr without_pmaps(const Graph& graph);

}  // namespace shoal::detail
