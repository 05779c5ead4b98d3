#include "train/mesh_transfer.h"

#include <algorithm>

#include "cluster/collectives.h"
#include "io/array_in_file.h"
#include "ops/sharded.h"
#include "shoal/processes.h"
#include "train/remote_shards.h"

namespace shoal::detail {
namespace {

/// Gives this process's shards of an array of `type`. Only `leader` has the `whole`.
std::vector<Stored> scatter_one(const Channel& channel, const Array& whole, int leader, const Type& type,
                                const ShardLayout& layout) {
  std::vector<Stored> shards;
  std::vector<std::byte> leaving;
  for (int rank = 0; rank < std::ssize(layout.indices); ++rank) {
    const bool own = process_of(layout, rank) == channel.index();
    if (!own && channel.index() != leader) continue;
    const std::vector<Cut>& cuts = layout.indices[rank].cuts;
    const auto obtain = [&](std::span<std::byte> shard) {
      Transfers transfers;
      if (channel.index() == leader) {
        if (!shard.empty()) read_elements(whole, runs_of(type.shape, cuts), shard);
        if (!own) channel.send(transfers, process_of(layout, rank), shard);
      } else {
        channel.receive(transfers, leader, shard);
      }
      channel.finish(transfers);
    };
    const std::size_t bytes = after_cuts(type, cuts).bytes();
    leaving.resize(own ? 0 : bytes);
    own ? shards.push_back(written_on(layout.mesh.devices[shards.size()].impl(), bytes, obtain))
        : obtain(leaving);
  }
  return shards;
}

}  // namespace

Arrays gather_weights(const spmd::Runner& runner, Arrays weights, bool receives, const WaitLimit& wait) {
  weights = runner.place(std::move(weights));
  RemoteShards shards(
      weights, processes_that_say_yes(gather_notes("asking who receives", {receives ? 1.0 : 0.0}, wait)),
      wait);
  const std::shared_ptr<File> file = receives ? std::make_shared<File>(File::open_scratch()) : nullptr;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; receives && i < weights.size(); ++i) {
    Array& x = weights[i];
    read_in_order(shards.readable(i), [&](std::span<const std::byte> bytes) { file->write(bytes); });
    Sharded sharded = *held_as<Sharded>(x);
    sharded.fetched = array_in_file(file, std::exchange(offset, offset + x.nbytes()), x.dtype(), x.shape());
    x = make_array(type_of(x), std::move(sharded));
  }
  shards.finish();
  return weights;
}

Arrays deal_variables(const spmd::Runner& runner, Arrays variables, int leader, const WaitLimit& wait) {
  with_processes("dealing the weights out", {}, wait, [&](const Channel& channel) {
    for (std::size_t variable = 0; variable < variables.size(); ++variable) {
      const Array whole = channel.index() == leader ? variables[variable] : Array();
      variables[variable] = {};
      variables[variable] = runner.assemble(
          variable, scatter_one(channel, whole, leader, runner.type(variable), runner.layout(variable)));
    }
  });
  return variables;
}

}  // namespace shoal::detail
