#include "train/remote_shards.h"

#include <algorithm>
#include <set>
#include <utility>

#include "cluster/job.h"
#include "ops/sharded.h"

namespace shoal::detail {
namespace {

using Round = Channel::Round;

/// Some consecutive elements of the shard of one rank. A reader's last request has none.
struct Request {
  std::int64_t array = 0, rank = 0, first = 0, count = 0;
};

/// Where the elements of one shard lie in its array.
class ShardRuns {
 public:
  ShardRuns(const Shape& whole, int rank, std::span<const Cut> cuts)
      : rank_(rank), runs_(runs_of(whole, cuts)) {
    for (const ElementRun& run : runs_) starts_.push_back(starts_.back() + run.count);
  }

  [[nodiscard]] int rank() const { return rank_; }

  /// The shard keeps the order of the array, so its elements among `wanted` are consecutive in it.
  [[nodiscard]] ElementRun part_in(ElementRun wanted) const {
    const std::int64_t first = elements_before(wanted.first);
    return {first, elements_before(wanted.first + wanted.count) - first};
  }

  /// Copies that part to its places among the elements `wanted`.
  void place(const std::byte* part, std::size_t width, ElementRun wanted,
             std::span<std::byte> destination) const {
    const std::int64_t end = wanted.first + wanted.count;
    for (auto run = first_ending_after(wanted.first); run != runs_.end() && run->first < end; ++run) {
      const std::int64_t first = std::max(run->first, wanted.first);
      const std::size_t bytes = (std::min(run->first + run->count, end) - first) * width;
      std::copy_n(std::exchange(part, part + bytes), bytes,
                  destination.subspan((first - wanted.first) * width).begin());
    }
  }

 private:
  [[nodiscard]] std::vector<ElementRun>::const_iterator first_ending_after(std::int64_t element) const {
    return std::ranges::partition_point(
        runs_, [&](const ElementRun& run) { return run.first + run.count <= element; });
  }
  [[nodiscard]] std::int64_t elements_before(std::int64_t element) const {
    const auto run = first_ending_after(element);
    return starts_[run - runs_.begin()] +
           (run == runs_.end() ? 0 : std::max<std::int64_t>(element - run->first, 0));
  }

  int rank_;
  std::vector<ElementRun> runs_;
  /// Where each run starts in the shard, and where the last ends.
  std::vector<std::int64_t> starts_{0};
};

}  // namespace

class RemoteShards::State {
 public:
  State(Arrays arrays, WaitLimit wait) : arrays_(std::move(arrays)), wait_(std::move(wait)) {
    for (const Array& x : arrays_) {
      const auto* sharded = held_as<Sharded>(x);
      for (int rank = 0; sharded != nullptr && rank < std::ssize(sharded->layout->indices); ++rank) {
        if (sharded->layout->indices[rank].is_first_replica)
          holders_.insert(process_of(*sharded->layout, rank));
      }
    }
  }

  [[nodiscard]] const Array& array(std::size_t index) const { return arrays_[index]; }
  [[nodiscard]] int index() const { return channel_.index(); }

  [[nodiscard]] bool is_asked() const { return holders_.contains(index()); }

  void answer(int reader) const {
    or_abandon([&] {
      for (Request request;;) {
        Transfers transfers;
        channel_.receive(transfers, reader, std::as_writable_bytes(std::span(&request, 1)), Round::request);
        channel_.finish(transfers);
        if (request.count == 0) return;
        const Array& x = arrays_.at(request.array);
        const Sharded& sharded = *held_as<Sharded>(x);
        const Buffer piece =
            piece_of(x, sharded.shards.at(request.rank - sharded.first_rank), {request.first, request.count});
        Transfers reply;
        channel_.send(reply, reader, {piece.get(), request.count * size_of(x.dtype())}, Round::reply);
        channel_.finish(reply);
      }
    });
  }

  void read(std::size_t index, ElementRun wanted, std::span<std::byte> destination) {
    const Array& x = arrays_[index];
    const ShardLayout& layout = *held_as<Sharded>(x)->layout;
    const std::size_t width = size_of(x.dtype());
    const std::vector<ShardRuns>& shards = shards_of(index);
    std::vector<Request> requests(shards.size());
    std::vector<Buffer> pieces(shards.size());
    or_abandon([&] {
      Transfers transfers;
      for (std::size_t i = 0; i < shards.size(); ++i) {
        const int rank = shards[i].rank();
        const ElementRun part = shards[i].part_in(wanted);
        if (part.count == 0) continue;
        if (const Stored* own = find_shard(x, layout.indices[rank].cuts)) {
          pieces[i] = piece_of(x, *own, part);
          continue;
        }
        const int holder = process_of(layout, rank);
        requests[i] = {static_cast<std::int64_t>(index), rank, part.first, part.count};
        pieces[i] = host_device().allocate(part.count * width);
        channel_.receive(transfers, holder, {pieces[i].get(), part.count * width}, Round::reply);
        channel_.send(transfers, holder, std::as_bytes(std::span(&requests[i], 1)), Round::request);
      }
      channel_.finish(transfers);
    });
    for (std::size_t i = 0; i < shards.size(); ++i) {
      if (pieces[i]) shards[i].place(pieces[i].get(), width, wanted, destination);
    }
  }

  void stop_reading() const {
    const Request last;
    or_abandon([&] {
      Transfers transfers;
      for (const int holder : holders_) {
        if (holder != index())
          channel_.send(transfers, holder, std::as_bytes(std::span(&last, 1)), Round::request);
      }
      channel_.finish(transfers);
    });
  }

 private:
  static Buffer piece_of(const Array& x, const Stored& shard, ElementRun part) {
    const std::size_t width = size_of(x.dtype());
    return within_reach(host_device(), advanced(shard, part.first * width), part.count * width).data;
  }

  /// Those of the array that was read last are kept, since it is read piece by piece.
  const std::vector<ShardRuns>& shards_of(std::size_t index) {
    if (std::exchange(last_array_, index) == index && !shards_.empty()) return shards_;
    const std::vector<ShardIndex>& indices = held_as<Sharded>(arrays_[index])->layout->indices;
    shards_.clear();
    for (int rank = 0; rank < std::ssize(indices); ++rank) {
      if (indices[rank].is_first_replica)
        shards_.emplace_back(arrays_[index].shape(), rank, indices[rank].cuts);
    }
    return shards_;
  }

  /// The other side would wait in vain for an exchange that has broken off.
  void or_abandon(FunctionRef<void()> exchange) const {
    try {
      exchange();
    } catch (...) {
      abandon_for_current_exception(*group_);
      throw;
    }
  }

  Arrays arrays_;
  WaitLimit wait_;
  /// The processes that have the first replica of some shard. No other is asked.
  std::set<int> holders_;
  std::shared_ptr<LinkedGroup> group_ = Job::current()->group();
  Channel channel_ = group_->channel("reading the shards of a mesh", wait_);
  std::size_t last_array_ = 0;
  std::vector<ShardRuns> shards_;
};

RemoteShards::RemoteShards(Arrays arrays, const std::vector<int>& readers, const WaitLimit& wait)
    : state_(std::make_shared<State>(std::move(arrays), wait)) {
  try {
    for (const int reader : readers) {
      is_reading_ = is_reading_ || reader == state_->index();
      if (reader != state_->index() && state_->is_asked())
        answering_.push_back(std::async(std::launch::async, &State::answer, state_, reader));
    }
  } catch (...) {
    // Without a thread for each reader, the group cannot go on, and failing it ends those that have started.
    abandon_for_current_exception(*Job::current()->group());
    throw;
  }
}

RemoteShards::~RemoteShards() {
  try {
    finish();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another error is on its way.
  }
}

Array RemoteShards::readable(std::size_t index) const {
  const Array& x = state_->array(index);
  if (held_as<Sharded>(x) == nullptr) return x;
  return make_deferred(type_of(x), [state = state_, index, width = size_of(x.dtype())](
                                       std::span<const ElementRun> runs, std::span<std::byte> destination) {
    for (const ElementRun& run : runs) {
      state->read(index, run, destination.first(run.count * width));
      destination = destination.subspan(run.count * width);
    }
  });
}

void RemoteShards::finish() {
  if (std::exchange(is_reading_, false)) state_->stop_reading();
  for (std::future<void>& answers : std::exchange(answering_, {})) answers.get();
}

}  // namespace shoal::detail
