#include "base/topology.h"

#include <algorithm>
#include <deque>
#include <map>

#include <hwloc.h>
#include <sched.h>
#include <unistd.h>

#include "base/fail.h"

namespace shoal::detail {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap new_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

std::shared_ptr<hwloc_topology> load_topology(const std::string& synthetic) {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) fail<Error>("hwloc cannot start.");
  std::shared_ptr<hwloc_topology> topology(raw, hwloc_topology_destroy);
  // Otherwise hwloc would move this thread to every core in turn, and wait for those that are busy.
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (!synthetic.empty() && hwloc_topology_set_synthetic(raw, synthetic.c_str()) != 0)
    fail("hwloc does not understand the topology \"{}\".", synthetic);
  if (hwloc_topology_load(raw) != 0) fail<Error>("hwloc cannot read the topology of this host.");
  return topology;
}

std::size_t l2_share_of(hwloc_topology_t topology) {
  const hwloc_obj* const cache = hwloc_get_obj_by_type(topology, HWLOC_OBJ_L2CACHE, 0);
  if (cache == nullptr) return 0;
  return cache->attr->cache.size /
         std::max(hwloc_get_nbobjs_inside_cpuset_by_type(topology, cache->cpuset, HWLOC_OBJ_CORE), 1);
}

}  // namespace

const Topology& Topology::of_this_process() {
  // Never destroyed, as the devices that use it are not.
  static const Topology& instance = *std::make_unique<Topology>("").release();
  return instance;
}

Topology::Topology(const std::string& synthetic)
    : handle_(load_topology(synthetic)), l2_bytes_per_core_(l2_share_of(handle_.get())) {
  hwloc_topology_t topology = handle_.get();
  const Bitmap allowed = new_bitmap();
  if (hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_THREAD) != 0) hwloc_bitmap_fill(allowed.get());
  const hwloc_obj* last_core = nullptr;
  for (hwloc_obj_t cpu = nullptr;
       (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    if (hwloc_bitmap_isset(allowed.get(), cpu->os_index) == 0) continue;
    const hwloc_obj* const core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || core != last_core) cores_.push_back({{}, hwloc_bitmap_first(cpu->nodeset)});
    cores_.back().cpus.push_back(static_cast<int>(cpu->os_index));
    last_core = core;
  }
  if (cores_.empty()) fail<Error>("hwloc finds no core that this process may use.");
}

std::vector<std::vector<Topology::Core>> Topology::place(int devices, int threads) const {
  std::map<int, std::deque<Core>> free;
  for (const Core& core : cores_) free[core.node].push_back(core);
  std::vector<std::vector<Core>> placed(devices);
  for (std::vector<Core>& own : placed) {
    while (std::ssize(own) < threads) {
      std::deque<Core>& roomiest =
          std::ranges::max_element(free, {}, [](const auto& node) { return node.second.size(); })->second;
      if (roomiest.empty())
        fail("{} devices of {} threads need more than {} cores.", devices, threads, cores_.size());
      for (; !roomiest.empty() && std::ssize(own) < threads; roomiest.pop_front())
        own.push_back(roomiest.front());
    }
  }
  return placed;
}

void Topology::prefer_node(std::span<std::byte> pages, int node) const {
  const Bitmap nodes = new_bitmap();
  hwloc_bitmap_only(nodes.get(), node);
  // Without HWLOC_MEMBIND_STRICT, a full node falls back on the others.
  hwloc_set_area_membind(handle_.get(), pages.data(), pages.size(), nodes.get(), HWLOC_MEMBIND_BIND,
                         HWLOC_MEMBIND_BYNODESET);
}

void pin_this_thread(const CpuSet& cpus) {
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

void unpin_this_thread() {
  // The main thread has the process's id, and is never pinned.
  if (cpu_set_t mask{}; sched_getaffinity(getpid(), sizeof mask, &mask) == 0)
    sched_setaffinity(0, sizeof mask, &mask);
}

}  // namespace shoal::detail
