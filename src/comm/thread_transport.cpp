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
  Room(const Shape& shape, Links* onward, Shape grid)
      : mesh(shape),
        links(onward),
        processes(std::move(grid)),
        ranks(static_cast<int>(element_count(shape))),
        seats(shape.size() * ranks) {}

  Shape mesh;
  Links* links;
  Shape processes;
  int ranks;
  /// By axis, then rank.
  std::vector<Seat> seats;
  Signal changed;

  struct Letter {
    Buffer payload;
    std::size_t bytes;
  };
  std::mutex mail_mutex;
  /// By sender, receiver and tag.
  std::map<std::array<int, 3>, std::deque<Letter>> mail;
};

/// The places of a row-major grid that differ from `place` only along `axis`.
Channel::Members line_through(const Shape& grid, int axis, int place) {
  const auto stride = static_cast<int>(element_count({grid.begin() + axis + 1, grid.end()}));
  const auto count = static_cast<int>(grid[axis]);
  return {place - place / stride % count * stride, stride, count};
}

class ThreadCommunicator final : public Communicator {
 public:
  void seat(Room& room, int rank) {
    room_ = &room;
    rank_ = rank;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int coordinate(int mesh_axis) const override {
    const Circle circle = circle_along(mesh_axis);
    return circle.self + own_block(mesh_axis) * circle.size;
  }

  [[nodiscard]] int members(int mesh_axis) const override {
    return circle_along(mesh_axis).size *
           static_cast<int>(spans_processes(mesh_axis) ? room_->processes[mesh_axis] : 1);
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
      const auto start = std::chrono::steady_clock::now();
      exchange_between_processes(
          channel(collective.mesh_axis, circle.first_rank, limit, collective.fingerprint), collective,
          members);
      if (rank_ == 0) count_wait(start);
    }
    barrier(circle, limit);
  }

  void send(const Route& to, Buffer payload, std::size_t bytes) override {
    const Circle circle = circle_along(to.mesh_axis);
    const int receiver = circle.rank(to.peer % circle.size);
    if (const int block = to.peer / circle.size; block != own_block(to.mesh_axis)) {
      channel(to.mesh_axis, channel_of(rank_, receiver, to.tag), {}, kMessage)
          .send(sending_, block, {payloads_.emplace_back(std::move(payload)).get(), bytes});
      return;
    }
    {
      const std::lock_guard lock(room_->mail_mutex);
      room_->mail[{rank_, receiver, to.tag}].push_back({std::move(payload), bytes});
    }
    room_->changed.notify();
  }

  void receive(const Route& from, std::span<std::byte> payload, const WaitLimit& limit) override {
    const Circle circle = circle_along(from.mesh_axis);
    const int member = from.peer % circle.size;
    const int block = from.peer / circle.size;
    if (block == own_block(from.mesh_axis)) return receive_here(circle, member, from.tag, payload, limit);
    const auto start = std::chrono::steady_clock::now();
    const Channel line =
        channel(from.mesh_axis, channel_of(circle.rank(member), rank_, from.tag), limit, kMessage);
    Transfers arriving;
    line.receive(arriving, block, payload);
    line.finish(arriving);
    if (rank_ == 0) count_wait(start);
  }

  void flush(const WaitLimit& limit) override {
    if (!sending_.empty()) room_->links->finish(sending_, limit, kMessage);
    payloads_.clear();
  }

  void keep(std::shared_ptr<const void> operands) override { kept_.push_back(std::move(operands)); }

  void check() const override {
    if (room_->links != nullptr) room_->links->check();
  }

  void leave() override {
    for (std::size_t axis = 0; axis < room_->mesh.size(); ++axis)
      room_->seats[axis * room_->ranks + rank_].left = true;
    room_->changed.notify();
  }

 private:
  [[nodiscard]] bool spans_processes(int mesh_axis) const {
    return room_->links != nullptr && room_->processes[mesh_axis] > 1;
  }

  /// This process's coordinate in the grid of processes.
  [[nodiscard]] int own_block(int mesh_axis) const {
    return spans_processes(mesh_axis) ? channel(mesh_axis, 0, {}, {}).index() : 0;
  }

  [[nodiscard]] Channel channel(int mesh_axis, int number, const WaitLimit& limit,
                                std::string_view purpose) const {
    Links& links = *room_->links;
    return {links, line_through(room_->processes, mesh_axis, links.index()), number, limit, purpose};
  }

  /// The numbers below `ranks` are those of collectives.
  [[nodiscard]] int channel_of(int sender, int receiver, int tag) const {
    return room_->ranks + (tag * room_->ranks + sender) * room_->ranks + receiver;
  }

  void receive_here(const Circle& circle, int member, int tag, std::span<std::byte> payload,
                    const WaitLimit& limit) const {
    const int sender = circle.rank(member);
    std::optional<Room::Letter> letter;
    const auto arrived_or_hopeless = [&] {
      const bool left = circle[member].left;
      const std::lock_guard lock(room_->mail_mutex);
      std::deque<Room::Letter>& letters = room_->mail[{sender, rank_, tag}];
      if (letters.empty()) return left;
      letter = std::move(letters.front());
      letters.pop_front();
      return true;
    };
    room_->changed.wait(arrived_or_hopeless, limit,
                        [&] { return fmt::format("{} from rank {}", kMessage, sender); });
    if (!letter) fail<Error>("rank {} finished while rank {} waited for {}.", sender, rank_, kMessage);
    if (letter->bytes != payload.size()) {
      fail<Error>("rank {} sent {} bytes, but rank {} expected {}.", sender, letter->bytes, rank_,
                  payload.size());
    }
    std::copy_n(letter->payload.get(), payload.size(), payload.begin());
  }

  [[nodiscard]] Circle circle_along(int mesh_axis) const {
    const auto [first, stride, size] = line_through(room_->mesh, mesh_axis, rank_);
    return {&room_->seats[mesh_axis * room_->ranks + first], first, stride, size, (rank_ - first) / stride};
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
  std::vector<std::shared_ptr<const void>> kept_;
  // The memory comes before the transfers, which have to end first.
  std::vector<Buffer> payloads_;
  Transfers sending_;
};

class ThreadGroup final : public CommunicatorGroup {
 public:
  ThreadGroup(const Shape& mesh, Links* links, const Shape& processes)
      : room_(mesh, links, processes), members_(room_.ranks) {
    for (int rank = 0; rank < room_.ranks; ++rank) members_[rank].seat(room_, rank);
  }

  Communicator& member(int rank) override { return members_[rank]; }

 private:
  Room room_;
  std::vector<ThreadCommunicator> members_;
};

}  // namespace

std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& block, Links* links, const Shape& processes) {
  return std::make_unique<ThreadGroup>(block, links, processes);
}

}  // namespace shoal::detail
