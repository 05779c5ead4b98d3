#include "comm/thread_transport.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/fail.h"
#include "base/numeric.h"
#include "base/signal.h"
#include "comm/process_exchange.h"
#include "comm/reduce.h"

namespace shoal::detail {
namespace {

using Kind = Collective::Kind;

/// One rank's place along one mesh axis. Only that rank writes it.
struct alignas(64) Seat {
  /// How many barriers the rank has reached. Peers read the fields below between two barriers.
  std::atomic<std::uint64_t> arrivals = 0;
  std::atomic<bool> left = false;
  const Collective* collective = nullptr;
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
};

/// The seats of the ranks in one collective.
struct Circle {
  Seat* first_seat;
  int first_rank;
  int stride;
  int size;
  int self;

  Seat& operator[](int member) const { return first_seat[static_cast<std::ptrdiff_t>(member) * stride]; }
  [[nodiscard]] int rank(int member) const { return first_rank + member * stride; }
};

/// Each member reduces one slice and hands it to all, so the work does not grow with their number.
void all_reduce(const Circle& circle, const Collective& collective) {
  constexpr std::int64_t kSliceGranule = 64;  // Keeps members out of each other's cache lines.
  for (std::size_t operand = 0; operand < collective.operands.size(); ++operand) {
    const Type& type = collective.operands[operand];
    const std::int64_t slice = round_up(ceil_div(type.size(), circle.size), kSliceGranule);
    const std::int64_t count = std::min(slice, type.size() - slice * circle.self);
    if (count <= 0) continue;
    const std::size_t offset = slice * circle.self * size_of(type.dtype);
    std::byte* own = circle[circle.self].outputs[operand] + offset;
    reduce_pairwise(
        collective.kind, type.dtype, circle.size,
        [&](int member) { return circle[member].inputs[operand] + offset; }, count, own);
    for (int member = 0; member < circle.size; ++member) {
      if (member != circle.self)
        std::memcpy(circle[member].outputs[operand] + offset, own, count * size_of(type.dtype));
    }
  }
}

void exchange(const Circle& circle, const Collective& collective) {
  const Type& type = collective.operands.front();
  const std::size_t bytes = type.bytes();
  const std::size_t row_bytes = bytes / circle.size;
  std::byte* result = circle[circle.self].outputs.front();
  const auto whole = [&](int member) { return circle[member].inputs.front(); };
  const auto own_row = [&](int member) { return whole(member) + circle.self * row_bytes; };
  switch (collective.kind) {
    case Kind::all_sum:
    case Kind::all_max:
    case Kind::all_min:
      all_reduce(circle, collective);
      break;
    case Kind::all_gather:
      for (int member = 0; member < circle.size; ++member)
        std::memcpy(result + member * bytes, whole(member), bytes);
      break;
    case Kind::sum_scatter:
      reduce_pairwise(collective.kind, type.dtype, circle.size, own_row, type.size() / circle.size, result);
      break;
    case Kind::all_to_all:
      for (int member = 0; member < circle.size; ++member)
        std::memcpy(result + member * row_bytes, own_row(member), row_bytes);
      break;
    case Kind::permute:
      if (const auto source = static_cast<int>(collective.sources[circle.self]); source >= 0) {
        std::memcpy(result, whole(source), bytes);
      } else {
        std::memset(result, 0, bytes);
      }
      break;
  }
}

void check_fingerprints(const Circle& circle) {
  const std::string& first = circle[0].collective->fingerprint;
  for (int member = 1; member < circle.size; ++member) {
    const std::string& other = circle[member].collective->fingerprint;
    if (other != first) fail_to_agree(circle.rank(0), first, circle.rank(member), other);
  }
}

/// What the ranks of a launch share.
struct Room {
  Room(const Shape& shape, Links* onward)
      : mesh(shape),
        links(onward),
        ranks(static_cast<int>(element_count(shape))),
        seats(shape.size() * ranks) {}

  Shape mesh;
  Links* links;
  int ranks;
  /// By axis, then rank.
  std::vector<Seat> seats;
  Signal changed;
};

class ThreadCommunicator final : public Communicator {
 public:
  void seat(Room& room, int rank) {
    room_ = &room;
    rank_ = rank;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int coordinate(int mesh_axis) const override {
    const Circle circle = circle_along(mesh_axis);
    return circle.self + (spans_processes(mesh_axis) ? room_->links->index() * circle.size : 0);
  }

  void run(const Collective& collective, std::span<const std::byte* const> inputs,
           std::span<std::byte* const> outputs, const WaitLimit& limit) override {
    const Circle circle = circle_along(collective.mesh_axis);
    Seat& own = circle[circle.self];
    own.collective = &collective;
    own.inputs = inputs;
    own.outputs = outputs;
    barrier(circle, limit);
    check_fingerprints(circle);
    if (!spans_processes(collective.mesh_axis)) {
      exchange(circle, collective);
    } else if (circle.self == 0) {
      std::vector<Operands> members;
      for (int member = 0; member < circle.size; ++member)
        members.push_back({circle[member].inputs, circle[member].outputs});
      // The circles of an inner pmap work at the same time, so each has a channel of its own.
      exchange_between_processes({*room_->links, circle.first_rank, limit, collective.fingerprint},
                                 collective, members);
    }
    barrier(circle, limit);
  }

  void leave() override {
    for (std::size_t axis = 0; axis < room_->mesh.size(); ++axis)
      room_->seats[axis * room_->ranks + rank_].left = true;
    room_->changed.notify();
  }

 private:
  [[nodiscard]] bool spans_processes(int mesh_axis) const {
    return mesh_axis == 0 && room_->links != nullptr;
  }

  [[nodiscard]] Circle circle_along(int mesh_axis) const {
    int stride = 1;
    for (std::size_t axis = mesh_axis + 1; axis < room_->mesh.size(); ++axis)
      stride *= static_cast<int>(room_->mesh[axis]);
    const auto size = static_cast<int>(room_->mesh[mesh_axis]);
    const int self = rank_ / stride % size;
    const int first_rank = rank_ - self * stride;
    return {&room_->seats[mesh_axis * room_->ranks + first_rank], first_rank, stride, size, self};
  }

  void barrier(const Circle& circle, const WaitLimit& limit) const {
    const std::uint64_t goal = ++circle[circle.self].arrivals;
    const auto first_missing = [&](int member) {
      while (member < circle.size && circle[member].arrivals >= goal) ++member;
      return member;
    };
    // Only the last to arrive wakes the sleepers; waking them at every arrival would be quadratic.
    int missing = first_missing(0);
    if (missing == circle.size) return room_->changed.notify();

    const std::string& fingerprint = circle[circle.self].collective->fingerprint;
    const auto complete_or_hopeless = [&] {
      missing = first_missing(missing);
      for (int member = missing; member < circle.size; ++member) {
        if (!circle[member].left || circle[member].arrivals >= goal) continue;
        missing = member;
        return true;
      }
      return missing == circle.size;
    };
    room_->changed.wait(complete_or_hopeless, limit,
                        [&] { return fmt::format("rank {} to join {}", circle.rank(missing), fingerprint); });
    if (missing < circle.size) {
      fail<Error>(
          "rank {} finished while rank {} waited for it in {}. Every rank has to make the same collectives.",
          circle.rank(missing), rank_, fingerprint);
    }
  }

  Room* room_ = nullptr;
  int rank_ = 0;
};

class ThreadGroup final : public CommunicatorGroup {
 public:
  ThreadGroup(const Shape& mesh, Links* links) : room_(mesh, links), members_(room_.ranks) {
    for (int rank = 0; rank < room_.ranks; ++rank) members_[rank].seat(room_, rank);
  }

  Communicator& member(int rank) override { return members_[rank]; }

 private:
  Room room_;
  std::vector<ThreadCommunicator> members_;
};

}  // namespace

std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& mesh, Links* links) {
  return std::make_unique<ThreadGroup>(mesh, links);
}

}  // namespace shoal::detail
