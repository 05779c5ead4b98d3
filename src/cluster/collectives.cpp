#include "cluster/collectives.h"

#include <chrono>
#include <cstring>
#include <numeric>

#include <membership.pb.h>

#include "base/fail.h"
#include "cluster/job.h"
#include "comm/all_reduce.h"
#include "ops/storage.h"
#include "shoal/distributed.h"
#include "shoal/shard_sum.h"

namespace shoal {
namespace detail {
namespace {

/// The memory of some arrays, which it keeps alive.
struct Contents {
  explicit Contents(const Arrays& arrays) : types(types_of(arrays)) {
    for (const Array& x : arrays) pointers.push_back(buffers.emplace_back(contents(x).data).get());
  }

  /// New memory for arrays of these types.
  explicit Contents(Types given) : types(std::move(given)) {
    for (const Type& type : types)
      pointers.push_back(buffers.emplace_back(host_device().allocate(type.bytes())).get());
  }

  [[nodiscard]] std::span<std::byte> bytes(std::size_t index) const {
    return {buffers[index].get(), types[index].bytes()};
  }

  [[nodiscard]] Arrays arrays() const {
    Arrays made;
    for (const Buffer& buffer : buffers)
      made.push_back(make_array(types[made.size()], Stored{buffer, &host_device()}));
    return made;
  }

  void broadcast(const Channel& channel, int sender, const std::vector<int>& receivers) const {
    std::vector<std::span<std::byte>> parts;
    for (const Type& type : types) parts.emplace_back(buffers[parts.size()].get(), type.bytes());
    channel.broadcast(sender, receivers, parts);
  }

  Types types;
  std::vector<Buffer> buffers;
  std::vector<const std::byte*> pointers;
};

std::string purpose_of(std::string_view name, const Contents& operands) {
  return fmt::format("{}({})", name, to_string(operands.types));
}

}  // namespace

std::vector<Note> with_processes(const std::string& purpose, const Note& note, const WaitLimit& wait,
                                 FunctionRef<void(const Channel&)> exchange) {
  const std::shared_ptr<ProcessGroup> current = current_group();
  if (current) current->check();
  if (process_count() == 1) return {note};
  const std::shared_ptr<LinkedGroup> group = Job::current()->group();
  const Channel channel = group->channel(purpose, wait);
  const auto start = std::chrono::steady_clock::now();
  // A disagreement is found by all alike, and leaves the group as it was.
  std::vector<Note> notes = group->meet(purpose, note, wait);
  try {
    exchange(channel);
  } catch (...) {
    abandon_for_current_exception(*group);
    throw;
  }
  count_wait(start);
  return notes;
}

std::vector<int> processes_that_say_yes(const std::vector<Note>& answers) {
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(answers); ++index) {
    if (answers[index][0] > 0) indices.push_back(index);
  }
  return indices;
}

std::vector<std::string> gather_texts(const std::string& purpose, const std::string& own,
                                      const WaitLimit& wait) {
  std::vector<std::string> texts{own};
  with_processes(purpose, {}, wait, [&](const Channel& channel) { texts = channel.all_gather(own); });
  return texts;
}

Weights broadcast_weights(const Channel& channel, int sender, const std::vector<int>& receivers,
                          const Weights& weights) {
  wire::Manifest manifest;
  manifest.mutable_metadata()->insert(weights.metadata.begin(), weights.metadata.end());
  Arrays arrays;
  for (const auto& [name, x] : weights.arrays) {
    wire::Manifest::Entry& entry = *manifest.add_arrays();
    entry.set_name(name);
    entry.set_dtype(static_cast<std::uint32_t>(x.dtype()));
    entry.mutable_shape()->Add(x.shape().begin(), x.shape().end());
    entry.set_weak(x.weakly_typed());
    arrays.push_back(x);
  }
  const auto spread = [&](auto elements) {
    channel.broadcast(sender, receivers, std::array{std::as_writable_bytes(elements)});
  };
  std::string text = manifest.SerializeAsString();
  std::uint64_t length = text.size();
  spread(std::span<std::uint64_t>(&length, 1));
  text.resize(length);
  spread(std::span(text));
  if (channel.index() == sender) {
    Contents(arrays).broadcast(channel, sender, receivers);
    return weights;
  }
  if (!manifest.ParseFromString(text))
    throw Error("internal error: another worker sent a malformed manifest");
  Types types;
  for (const wire::Manifest::Entry& entry : manifest.arrays())
    types.push_back(
        {static_cast<DType>(entry.dtype()), {entry.shape().begin(), entry.shape().end()}, entry.weak()});
  const Contents received(std::move(types));
  received.broadcast(channel, sender, receivers);
  Weights copy{{}, {manifest.metadata().begin(), manifest.metadata().end()}};
  int index = 0;
  for (Array& x : received.arrays()) copy.arrays.emplace(manifest.arrays(index++).name(), std::move(x));
  return copy;
}

Arrays sum_over_processes(const Arrays& leaves, const WaitLimit& wait) {
  Contents operands(leaves);
  with_processes(purpose_of("all_sum", operands), {}, wait, [&](const Channel& channel) {
    std::vector<std::int64_t> starts;
    for (int start = 0; start <= channel.size(); ++start) starts.push_back(start);
    const Subtree own{{channel.index(), channel.index() + 1}, operands.pointers};
    operands.buffers = all_reduce(
        channel, {Collective::Kind::all_sum, operands.types, starts, {&own, 1}, kDefaultBucketBytes});
  });
  return operands.arrays();
}

Arrays gather_from_processes(const Arrays& leaves, const WaitLimit& wait) {
  const Contents own(leaves);
  Types types = own.types;
  for (Type& type : types) type.shape.insert(type.shape.begin(), process_count());
  const Contents all(std::move(types));
  const auto row = [&](std::size_t leaf, int process) {
    return all.bytes(leaf).subspan(process * own.types[leaf].bytes(), own.types[leaf].bytes());
  };
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf)
    std::ranges::copy(own.bytes(leaf), row(leaf, process_index()).begin());
  with_processes(purpose_of("all_gather", own), {}, wait, [&](const Channel& channel) {
    for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) channel.all_gather(all.bytes(leaf));
  });
  return all.arrays();
}

Arrays broadcast_to_processes(const Arrays& leaves, const WaitLimit& wait) {
  const Contents operands = process_index() == 0 ? Contents(leaves) : Contents(types_of(leaves));
  with_processes(purpose_of("broadcast", operands), {}, wait, [&](const Channel& channel) {
    std::vector<int> others(channel.size() - 1);
    std::iota(others.begin(), others.end(), 1);
    operands.broadcast(channel, 0, others);
  });
  return operands.arrays();
}

}  // namespace detail

void distributed::barrier(const WaitLimit& wait) {
  detail::with_processes("barrier", {}, wait, [](const detail::Channel& /*channel*/) {});
}

}  // namespace shoal
