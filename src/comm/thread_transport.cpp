#include "comm/thread_transport.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fail.h"
#include "base/numeric.h"
#include "base/signal.h"
#include "comm/process_exchange.h"
#include "comm/reduce.h"

namespace shoal::detail {
namespace {

using Kind = Collective::Kind;

constexpr std::string_view kMessage = "a message between stages";

/// Ranks meet in a tree with this many to a node, so that few of them write to any one cache line. All watch
/// the root's children themselves: in a small group, one line then brings both a peer's arrival and its
/// operands.
constexpr int kFanIn = 8;
constexpr int kMostLevels = 4;

/// What the ranks of a group share in a launch of more than `kFanIn`. Its first member's slot holds it.
struct alignas(64) Gate {
  /// Only in a group that is too large for a waiting rank to watch every member.
  std::atomic<bool> has_lost_a_rank = false;
  std::atomic<bool> disagrees = false;
  Signal changed;
};

/// One rank's place along one mesh axis.
struct alignas(64) Slot {
  /// How many barriers the rank has reached. Peers read the fields below between two barriers.
  std::atomic<std::uint64_t> arrivals = 0;
  /// If the rank is the first below a child of the root: how many all ranks below that child have reached.
  std::atomic<std::uint64_t> branch_arrivals = 0;
  std::atomic<bool> left = false;
  const Collective* collective = nullptr;
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
  /// By level, the arrivals at the lower nodes of the tree whose first member this is.
  alignas(64) std::array<std::atomic<std::uint64_t>, kMostLevels - 1> counts{};
  Gate gate;
};

/// The slots of the ranks in one collective.
struct Group {
  Slot* first_slot;
  int first_rank;
  int stride;
  int size;
  int self;

  Slot& operator[](int member) const { return first_slot[static_cast<std::ptrdiff_t>(member) * stride]; }
  [[nodiscard]] int rank(int member) const { return first_rank + member * stride; }
};

/// Each member reduces one slice and hands it to all, so the work does not grow with their number.
void all_reduce(const Group& group, const Collective& collective) {
  // A slice meets every member, which has to be repaid by its length.
  constexpr std::int64_t kSliceGranule = 512;
  for (std::size_t operand = 0; operand < collective.operands.size(); ++operand) {
    const Type& type = collective.operands[operand];
    const std::int64_t slice = round_up(ceil_div(type.size(), group.size), kSliceGranule);
    // Small operands fall to the members in turn.
    const std::int64_t first = slice * ((group.self + static_cast<std::int64_t>(operand)) % group.size);
    const std::int64_t count = std::min(slice, type.size() - first);
    if (count <= 0) continue;
    const std::size_t offset = first * size_of(type.dtype);
    std::byte* own = group[group.self].outputs[operand] + offset;
    reduce_pairwise(
        collective.kind, type.dtype, group.size,
        [&](int member) { return group[member].inputs[operand] + offset; }, count, own);
    for (int member = 0; member < group.size; ++member) {
      if (member != group.self)
        std::memcpy(group[member].outputs[operand] + offset, own, count * size_of(type.dtype));
    }
  }
}

void exchange(const Group& group, const Collective& collective) {
  const Type& type = collective.operands.front();
  const std::size_t bytes = type.bytes();
  const std::size_t row_bytes = bytes / group.size;
  std::byte* result = group[group.self].outputs.front();
  const auto whole = [&](int member) { return group[member].inputs.front(); };
  const auto own_row = [&](int member) { return whole(member) + group.self * row_bytes; };
  switch (collective.kind) {
    case Kind::all_sum:
    case Kind::all_max:
    case Kind::all_min:
      all_reduce(group, collective);
      break;
    case Kind::all_gather:
      for (int member = 0; member < group.size; ++member)
        std::memcpy(result + member * bytes, whole(member), bytes);
      break;
    case Kind::sum_scatter:
      reduce_pairwise(collective.kind, type.dtype, group.size, own_row, type.size() / group.size, result);
      break;
    case Kind::all_to_all:
      for (int member = 0; member < group.size; ++member)
        std::memcpy(result + member * row_bytes, own_row(member), row_bytes);
      break;
    case Kind::permute:
      if (const auto source = static_cast<int>(collective.sources[group.self]); source >= 0) {
        std::memcpy(result, whole(source), bytes);
      } else {
        std::memset(result, 0, bytes);
      }
      break;
  }
}

/// How many ranks each child of the root stands for.
int ranks_of_branch(const Group& group) {
  int ranks = 1;
  for (int level = 1; level < kMostLevels && ranks * kFanIn < group.size; ++level) ranks *= kFanIn;
  return ranks;
}

/// Whether the members from `first` to `end`, `step` apart, have brought one collective.
bool agree(const Group& group, int first, int end, int step) {
  const Collective* const own = group[first].collective;
  for (int member = first + step; member < end; member += step) {
    const Collective* const other = group[member].collective;
    if (other != own && other->fingerprint != own->fingerprint) return false;
  }
  return true;
}

/// Climbs the tree for as long as this rank is the last to reach a node, and says whether it has come to the
/// root. At each node on the way it compares the collectives of the children.
bool reaches_root(const Group& group, std::uint64_t barrier, int branch) {
  for (int level = 0, step = 1; step < branch; ++level, step *= kFanIn) {
    const int first = group.self / (step * kFanIn) * (step * kFanIn);
    const int end = std::min(first + step * kFanIn, group.size);
    if (++group[first].counts[level] < barrier * ceil_div(end - first, step)) return false;
    if (!agree(group, first, end, step)) group[0].gate.disagrees = true;
  }
  return true;
}

void check_fingerprints(const Group& group) {
  // A small group has no lower nodes that could disagree, and so need not fetch the gate's cache line.
  if ((group.size <= kFanIn || !group[0].gate.disagrees) &&
      agree(group, 0, group.size, ranks_of_branch(group)))
    return;
  const std::string& first = group[0].collective->fingerprint;
  for (int member = 1; member < group.size; ++member) {
    const std::string& other = group[member].collective->fingerprint;
    if (other != first) fail_to_agree(group.rank(0), first, group.rank(member), other);
  }
}

/// What the ranks of a launch share.
struct LaunchState {
  LaunchState(const Shape& shape, Links* onward, Shape grid)
      : mesh(shape),
        links(onward),
        processes(std::move(grid)),
        ranks(static_cast<int>(element_count(shape))),
        slots(shape.size() * ranks) {}

  Shape mesh;
  Links* links;
  Shape processes;
  int ranks;
  /// By axis, then rank.
  std::vector<Slot> slots;
  /// For messages, and for the collectives of a small launch.
  Signal changed;

  struct Message {
    Buffer payload;
    std::size_t bytes;
  };
  std::mutex mail_mutex;
  /// By sender, receiver and tag.
  std::map<std::array<int, 3>, std::deque<Message>> mail;
};

/// The places of a row-major grid that differ from `place` only along `axis`.
Channel::Members line_through(const Shape& grid, int axis, int place) {
  const auto stride = static_cast<int>(element_count({grid.begin() + axis + 1, grid.end()}));
  const auto count = static_cast<int>(grid[axis]);
  return {place - place / stride % count * stride, stride, count};
}

class ThreadCommunicator final : public Communicator {
 public:
  void attach(LaunchState& state, int rank) {
    state_ = &state;
    rank_ = rank;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int coordinate(int mesh_axis) const override {
    const Group group = group_along(mesh_axis);
    return group.self + own_block(mesh_axis) * group.size;
  }

  [[nodiscard]] int members(int mesh_axis) const override {
    return group_along(mesh_axis).size *
           static_cast<int>(spans_processes(mesh_axis) ? state_->processes[mesh_axis] : 1);
  }

  void run(const Collective& collective, std::span<const std::byte* const> inputs,
           std::span<std::byte* const> outputs, const WaitLimit& limit) override {
    const Group group = group_along(collective.mesh_axis);
    Slot& own = group[group.self];
    own.collective = &collective;
    own.inputs = inputs;
    own.outputs = outputs;
    barrier(group, limit);
    check_fingerprints(group);
    if (!spans_processes(collective.mesh_axis)) {
      exchange(group, collective);
    } else if (group.self == 0) {
      std::vector<Operands> members;
      for (int member = 0; member < group.size; ++member)
        members.push_back({group[member].inputs, group[member].outputs});
      // The groups of an inner pmap work at the same time, so each has a channel of its own.
      const auto start = std::chrono::steady_clock::now();
      exchange_between_processes(
          channel(collective.mesh_axis, group.first_rank, limit, collective.fingerprint), collective,
          members);
      if (rank_ == 0) count_wait(start);
    }
    barrier(group, limit);
  }

  void send(const Route& to, Buffer payload, std::size_t bytes) override {
    const Group group = group_along(to.mesh_axis);
    const int receiver = group.rank(to.peer % group.size);
    if (const int block = to.peer / group.size; block != own_block(to.mesh_axis)) {
      channel(to.mesh_axis, channel_of(rank_, receiver, to.tag), {}, kMessage)
          .send(sending_, block, {payloads_.emplace_back(std::move(payload)).get(), bytes});
      return;
    }
    {
      const std::lock_guard lock(state_->mail_mutex);
      state_->mail[{rank_, receiver, to.tag}].push_back({std::move(payload), bytes});
    }
    state_->changed.notify();
  }

  void receive(const Route& from, std::span<std::byte> payload, const WaitLimit& limit) override {
    const Group group = group_along(from.mesh_axis);
    const int member = from.peer % group.size;
    const int block = from.peer / group.size;
    if (block == own_block(from.mesh_axis)) return receive_here(group, member, from.tag, payload, limit);
    const auto start = std::chrono::steady_clock::now();
    const Channel line =
        channel(from.mesh_axis, channel_of(group.rank(member), rank_, from.tag), limit, kMessage);
    Transfers arriving;
    line.receive(arriving, block, payload);
    line.finish(arriving);
    if (rank_ == 0) count_wait(start);
  }

  void flush(const WaitLimit& limit) override {
    if (!sending_.empty()) state_->links->finish(sending_, limit, kMessage);
    payloads_.clear();
  }

  void keep(std::shared_ptr<const void> operands) override { kept_.push_back(std::move(operands)); }

  void check() const override {
    if (state_->links != nullptr) state_->links->check();
  }

  void leave() override {
    for (int axis = 0; axis < std::ssize(state_->mesh); ++axis) {
      const Group group = group_along(axis);
      group[group.self].left = true;
      if (group.size > kFanIn) group[0].gate.has_lost_a_rank = true;
      signal_of(group).notify();
    }
    state_->changed.notify();
  }

 private:
  [[nodiscard]] bool spans_processes(int mesh_axis) const {
    return state_->links != nullptr && state_->processes[mesh_axis] > 1;
  }

  /// This process's coordinate in the grid of processes.
  [[nodiscard]] int own_block(int mesh_axis) const {
    return spans_processes(mesh_axis) ? channel(mesh_axis, 0, {}, {}).index() : 0;
  }

  [[nodiscard]] Channel channel(int mesh_axis, int number, const WaitLimit& limit,
                                std::string_view purpose) const {
    Links& links = *state_->links;
    return {links, line_through(state_->processes, mesh_axis, links.index()), number, limit, purpose};
  }

  /// The numbers below `ranks` are those of collectives.
  [[nodiscard]] int channel_of(int sender, int receiver, int tag) const {
    return state_->ranks + (tag * state_->ranks + sender) * state_->ranks + receiver;
  }

  void receive_here(const Group& group, int member, int tag, std::span<std::byte> payload,
                    const WaitLimit& limit) const {
    const int sender = group.rank(member);
    std::optional<LaunchState::Message> letter;
    const auto arrived_or_hopeless = [&] {
      const bool left = group[member].left;
      const std::lock_guard lock(state_->mail_mutex);
      std::deque<LaunchState::Message>& letters = state_->mail[{sender, rank_, tag}];
      if (letters.empty()) return left;
      letter = std::move(letters.front());
      letters.pop_front();
      return true;
    };
    state_->changed.wait(arrived_or_hopeless, limit,
                         [&] { return fmt::format("{} from rank {}", kMessage, sender); });
    if (!letter) fail<Error>("rank {} finished while rank {} waited for {}.", sender, rank_, kMessage);
    if (letter->bytes != payload.size()) {
      fail<Error>("rank {} sent {} bytes, but rank {} expected {}.", sender, letter->bytes, rank_,
                  payload.size());
    }
    std::copy_n(letter->payload.get(), payload.size(), payload.begin());
  }

  [[nodiscard]] Group group_along(int mesh_axis) const {
    const auto [first, stride, size] = line_through(state_->mesh, mesh_axis, rank_);
    return {&state_->slots[mesh_axis * state_->ranks + first], first, stride, size, (rank_ - first) / stride};
  }

  /// The ranks of a small launch share one signal, which spares them the fetch of the gate's cache line.
  [[nodiscard]] Signal& signal_of(const Group& group) const {
    return state_->ranks <= kFanIn ? state_->changed : group[0].gate.changed;
  }

  void barrier(const Group& group, const WaitLimit& limit) const {
    // Only this rank writes its count, which others read once they have lost a rank or waited too long.
    const std::uint64_t goal = group[group.self].arrivals.load(std::memory_order_relaxed) + 1;
    group[group.self].arrivals.store(goal, std::memory_order_release);
    const int branch = ranks_of_branch(group);
    if (reaches_root(group, goal, branch)) {
      group[group.self / branch * branch].branch_arrivals = goal;
      signal_of(group).notify();
    }
    const auto all_have_come = [&] {
      int first = 0;
      while (first < group.size && group[first].branch_arrivals >= goal) first += branch;
      return first >= group.size;
    };
    const auto first_missing = [&](bool has_left) {
      int member = 0;
      while (member < group.size && ((has_left && !group[member].left) || group[member].arrivals >= goal))
        ++member;
      return member;
    };
    const std::string& fingerprint = group[group.self].collective->fingerprint;
    signal_of(group).wait(
        [&] {
          const bool may_have_left = group.size <= kFanIn || group[0].gate.has_lost_a_rank;
          return all_have_come() || (may_have_left && first_missing(true) < group.size);
        },
        limit,
        [&] {
          return fmt::format("rank {} to join {}", group.rank(first_missing(false) % group.size),
                             fingerprint);
        });
    if (!all_have_come()) {
      fail<Error>(
          "rank {} finished while rank {} waited for it in {}. Every rank has to make the same collectives.",
          group.rank(first_missing(true)), rank_, fingerprint);
    }
  }

  LaunchState* state_ = nullptr;
  int rank_ = 0;
  std::vector<std::shared_ptr<const void>> kept_;
  // The memory comes before the transfers, which have to end first.
  std::vector<Buffer> payloads_;
  Transfers sending_;
};

class ThreadGroup final : public CommunicatorGroup {
 public:
  ThreadGroup(const Shape& mesh, Links* links, const Shape& processes)
      : state_(mesh, links, processes), members_(state_.ranks) {
    for (int rank = 0; rank < state_.ranks; ++rank) members_[rank].attach(state_, rank);
  }

  Communicator& member(int rank) override { return members_[rank]; }

 private:
  LaunchState state_;
  std::vector<ThreadCommunicator> members_;
};

}  // namespace

std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& block, Links* links, const Shape& processes) {
  return std::make_unique<ThreadGroup>(block, links, processes);
}

}  // namespace shoal::detail
