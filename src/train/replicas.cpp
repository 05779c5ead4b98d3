#include "train/replicas.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "io/file.h"
#include "ops/sharded.h"

namespace shoal::detail {
namespace {

/// Which parts this process holds, and their content.
Note checksums_of_shards(const Arrays& weights) {
  Checksum places;
  Checksum content;
  for (const Array& x : weights) {
    const auto* sharded = held_as<Sharded>(x);
    for (std::size_t i = 0; sharded != nullptr && i < sharded->shards.size(); ++i) {
      const std::vector<Cut>& cuts = sharded->layout->indices[sharded->first_rank + i].cuts;
      for (const Cut& cut : cuts)
        places.add_text(fmt::format("{} {} {} {}", cut.axis, cut.groups, cut.start, cut.length));
      places.add_text(";");
      const std::size_t bytes = after_cuts(type_of(x), cuts).bytes();
      if (bytes > 0) content.add({within_reach(host_device(), sharded->shards[i], bytes).data.get(), bytes});
    }
  }
  const auto number = [](const Checksum& sum) {
    return static_cast<double>(std::stoul(sum.hex(), nullptr, 16));
  };
  return {number(places), number(content)};
}

}  // namespace

void check_replicas(const Arrays& weights, std::int64_t step, const WaitLimit& wait) {
  const std::vector<Note> notes = gather_notes(fmt::format("comparing checksums after step {}", step),
                                               checksums_of_shards(weights), wait);
  const auto rank = [](int index) { return Job::current()->group()->links().rank(index); };
  // By the checksum of some parts' places: the first process that holds them.
  std::map<double, int> first_holders;
  for (int index = 0; index < std::ssize(notes); ++index) {
    const int first = first_holders.try_emplace(notes[index][0], index).first->second;
    if (notes[index] == notes[first]) continue;
    const bool first_is_odd =
        std::ranges::count(notes, notes[first]) < std::ranges::count(notes, notes[index]);
    fail<DataLoss>(
        "after step {}, the weights of rank {} differ from those of rank {}, as they would with faulty "
        "memory. "
        "Check those hosts, and resume from the last checkpoint.",
        step, rank(first_is_odd ? first : index), rank(first_is_odd ? index : first));
  }
}

}  // namespace shoal::detail
