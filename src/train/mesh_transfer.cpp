#include "train/mesh_transfer.h"

#include <algorithm>

#include "cluster/collectives.h"
#include "io/array_in_file.h"
#include "ops/sharded.h"
#include "shoal/processes.h"

namespace shoal::detail {
namespace {

int process_of(const ShardLayout& layout, int rank) {
  return rank / static_cast<int>(layout.mesh.devices.size());
}

/// Writes each shard to its place in `file`, if there is one, where the array starts at `offset`.
void gather_one(const Channel& channel, const Array& x, const std::vector<int>& receivers, File* file,
                std::uint64_t offset) {
  const Sharded& sharded = *held_as<Sharded>(x);
  std::vector<std::byte> arriving;
  for (int rank = 0; rank < std::ssize(sharded.layout->indices); ++rank) {
    const auto& [cuts, is_first_replica] = sharded.layout->indices[rank];
    const std::size_t bytes = after_cuts(type_of(x), cuts).bytes();
    if (!is_first_replica || bytes == 0) continue;
    const int holder = process_of(*sharded.layout, rank);
    Buffer own;
    Transfers transfers;
    if (holder == channel.index()) {
      own = within_reach(host_device(), sharded.shards[rank - sharded.first_rank], bytes).data;
      for (const int receiver : receivers) {
        if (receiver != holder) channel.send(transfers, receiver, {own.get(), bytes});
      }
    } else if (file != nullptr) {
      arriving.resize(bytes);
      channel.receive(transfers, holder, arriving);
    }
    channel.finish(transfers);
    if (file == nullptr) continue;
    const std::size_t width = size_of(x.dtype());
    const std::byte* next = own ? own.get() : arriving.data();
    for (const ElementRun& run : runs_of(x.shape(), cuts)) {
      file->seek(offset + run.first * width);
      file->write({std::exchange(next, next + run.count * width), run.count * width});
    }
  }
}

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

Arrays gather_variables(const spmd::Runner& runner, Arrays variables, bool receives, const WaitLimit& wait) {
  variables = runner.place(std::move(variables));
  std::vector<int> receivers;
  const std::vector<Note> answers = gather_notes("asking who receives", {receives ? 1.0 : 0.0}, wait);
  for (int index = 0; index < std::ssize(answers); ++index) {
    if (answers[index][0] > 0) receivers.push_back(index);
  }
  with_processes("gathering the weights", {}, wait, [&](const Channel& channel) {
    const std::shared_ptr<File> file = receives ? std::make_shared<File>(File::open_scratch()) : nullptr;
    std::uint64_t offset = 0;
    for (Array& x : variables) {
      gather_one(channel, x, receivers, file.get(), offset);
      if (!receives) continue;
      Sharded sharded = *held_as<Sharded>(x);
      sharded.fetched = array_in_file(file, std::exchange(offset, offset + x.nbytes()), x.dtype(), x.shape());
      x = make_array(type_of(x), std::move(sharded));
    }
  });
  return variables;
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
