#pragma once

// The cores, caches and NUMA nodes of the host, from hwloc.

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct hwloc_topology;

namespace shoal::detail {

/// Some whole cores, by the system's numbers of their hardware threads.
using CpuSet = std::vector<int>;

class Topology {
 public:
  struct Core {
    /// More than one with SMT. Those share the core's FMA units, so a second thread would gain nothing.
    CpuSet cpus;
    /// The system's number of its NUMA node.
    int node;
  };

  /// The part of this host that the process's affinity mask allowed when it was first asked for.
  static const Topology& of_this_process();
  /// From a description in hwloc's words, such as "pack:2 numa:1 l2:8 core:1 pu:2".
  explicit Topology(const std::string& synthetic);

  /// Cores that share a cache or a node are adjacent.
  [[nodiscard]] const std::vector<Core>& cores() const { return cores_; }
  [[nodiscard]] bool has_several_nodes() const { return cores_.front().node != cores_.back().node; }
  /// The second-level cache of the first core, over the cores that share it. 0 if it is unknown.
  [[nodiscard]] std::size_t l2_bytes_per_core() const { return l2_bytes_per_core_; }

  /// The cores of `devices` devices of `threads` threads each, which have to be no more than there are. The
  /// nodes take devices in turn, so the devices that help one shard, which are evenly spaced, share a node.
  /// A device spans nodes only if none has enough cores left.
  [[nodiscard]] std::vector<std::vector<Core>> place(int devices, int threads) const;

  /// Asks that untouched pages come from `node` for as long as it has room. The system may refuse.
  void prefer_node(std::span<std::byte> pages, int node) const;

 private:
  std::shared_ptr<hwloc_topology> handle_;
  std::vector<Core> cores_;
  std::size_t l2_bytes_per_core_ = 0;
};

/// Keeps the calling thread to `cpus`, if the system allows it.
void pin_this_thread(const CpuSet& cpus);
/// For a new thread that runs the user's code. A pinned one may have started it, and whatever it starts in
/// turn would inherit that one core.
void unpin_this_thread();

}  // namespace shoal::detail
