#include "spmd/launcher.h"

#include <algorithm>

#include "base/profile.h"
#include "base/work_stealing.h"
#include "base/worker.h"
#include "ops/rules.h"

namespace shoal::detail::spmd {

std::optional<Shape> block_of(const Shape& sizes, std::int64_t count) {
  Shape box(sizes.size());
  for (std::size_t axis = sizes.size(); axis-- > 0; count /= box[axis]) {
    box[axis] = std::min(count, sizes[axis]);
    if (count % box[axis] != 0 || sizes[axis] % box[axis] != 0) return std::nullopt;
  }
  return box;
}

Shape blocks_in(Shape sizes, const Shape& block) {
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] /= block[axis];
  return sizes;
}

MeshLauncher::MeshLauncher(sharding::Mesh mesh, const std::vector<Device>& idle) : mesh_(std::move(mesh)) {
  static Worker communication_thread{std::string(kCommunicationTrack)};
  const std::vector<Device> all = joined(mesh_.devices, idle);
  const std::size_t count = mesh_.devices.size();
  for (std::size_t rank = 0; rank < count; ++rank) {
    std::vector<Device> own;
    for (std::size_t index = rank; index < all.size(); index += count) own.push_back(all[index]);
    teams_.push_back(team_of(own));
    if (rank > 0) workers_.push_back(own.front().impl().workers().front());
  }
  workers_.push_back(&communication_thread);
  team_ = team_of(all);
  if (count > 0) block_ = block_of(mesh_.axis_sizes, ranks()).value();
  // Only threads with a core each need to steal work: the system moves others to the cores that are free.
  steals_work_ = count > 1 && device(0).is_host() && team_.size() <= usable_cores();
}

void MeshLauncher::launch(const WaitLimit& wait, Task task, ProcessGroup* group) const {
  const std::unique_ptr<CommunicatorGroup> communicators =
      group != nullptr ? group->connect(block_, blocks_in(mesh_.axis_sizes, block_))
                       : device(0).backend().connect(block_);
  const auto run_rank = [&](int rank) {
    const ProfileBranch branch(ranks());
    Communicator& communicator = communicators->member(rank);
    task(rank, {teams_[rank], wait, &communicator, device(rank).name(), &device(rank)});
    communicator.flush(wait);
    communicator.leave();
  };
  run_together(std::span(workers_).first(ranks() - 1), wait, run_rank, [&](int rank) {
    if (group != nullptr) abandon_for_current_exception(*group);
    communicators->member(rank).leave();
  });
}

void MeshLauncher::launch_independent(const WaitLimit& wait, Task task, const Overlap* overlap) const {
  std::optional<WorkStealingGroup> stealing;
  if (steals_work_) stealing.emplace(ranks(), wait);
  const auto run_rank = [&](int rank) {
    if (rank == ranks()) return overlap->run();
    const auto own = [&] { task(rank, {teams_[rank], wait, nullptr, device(rank).name(), &device(rank)}); };
    stealing ? stealing->take_part(rank, own) : own();
  };
  run_together(std::span(workers_).first(ranks() - (overlap != nullptr ? 0 : 1)), wait, run_rank,
               [&](int /*rank*/) {
                 if (overlap != nullptr) overlap->release();
               });
}

}  // namespace shoal::detail::spmd
