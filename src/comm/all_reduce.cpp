// The operands lie end to end, the last one first, and buckets are ranges of that flat form. A bucket goes up
// the tree of exchange_plan.h. At each node a process adds up its share of all whole subtrees of the sum that
// lie within the node, which are its *pieces*. So the order of the additions is that of the terms, however
// the processes are grouped. The finished shares then go down the tree again. With one piece for each node,
// that moves as many bytes as a ring.

#include "comm/all_reduce.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/numeric.h"
#include "comm/reduce.h"

namespace shoal::detail {
namespace {

using Round = Channel::Round;

/// Smaller slices would cost more in messages than they save in bytes.
constexpr std::size_t kSliceGranule = 4096;
/// About what a link carries in the time of one more round.
constexpr std::size_t kBytesOfRound = std::size_t{64} << 10;

struct Span {
  std::size_t begin = 0, end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
};

class FlatForm {
 public:
  explicit FlatForm(std::span<const Type> operands) : operands_(operands), offsets_(operands.size()) {
    for (std::size_t operand = operands.size(); operand-- > 0;) {
      offsets_[operand] = bytes_;
      bytes_ += round_up(operands[operand].bytes(), kAlignment);
    }
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::size_t offset(std::size_t operand) const { return offsets_[operand]; }

  /// The first of the operands that start before `end`.
  [[nodiscard]] std::size_t first_before(std::size_t end) const {
    return std::ranges::partition_point(offsets_, [&](std::size_t offset) { return offset >= end; }) -
           offsets_.begin();
  }

  /// Calls visit(operand, its part of `span`) for the operands that have one.
  void for_each_part(Span span, FunctionRef<void(std::size_t, Span)> visit) const {
    for (std::size_t operand = first_before(span.end); operand < offsets_.size(); ++operand) {
      const Span part{std::max(span.begin, offsets_[operand]),
                      std::min(span.end, offsets_[operand] + operands_[operand].bytes())};
      if (part.begin < part.end) visit(operand, part);
      if (offsets_[operand] <= span.begin) break;
    }
  }

 private:
  std::span<const Type> operands_;
  std::vector<std::size_t> offsets_;
  std::size_t bytes_ = 0;
};

/// The pieces of a node's children, in order, and those of the node, which they add up to.
struct Pieces {
  /// By child: its first piece. Like `starts`, it ends with one entry more.
  std::vector<int> first_of_child;
  std::vector<std::int64_t> starts;
  std::vector<TermRange> sums;

  Pieces(const ExchangeLevel& level, std::span<const std::int64_t> terms) {
    const auto within = [&](int first, int end) {
      return subtrees_within({terms[first], terms[end]}, terms.back());
    };
    for (std::size_t child = 0; child + 1 < level.bounds.size(); ++child) {
      first_of_child.push_back(static_cast<int>(starts.size()));
      for (const TermRange& piece : within(level.bounds[child], level.bounds[child + 1]))
        starts.push_back(piece.begin);
    }
    first_of_child.push_back(static_cast<int>(starts.size()));
    starts.push_back(terms[level.bounds.back()]);
    sums = within(level.bounds.front(), level.bounds.back());
  }

  [[nodiscard]] int count() const { return first_of_child.back(); }
  [[nodiscard]] int count_of(int child) const { return first_of_child[child + 1] - first_of_child[child]; }
};

/// One span of the flat form for each of some pieces.
struct Planes {
  std::byte* data = nullptr;
  Span span{};
  std::size_t stride = span.size();

  [[nodiscard]] std::span<std::byte> part(int piece, Span within) const {
    if (within.size() == 0) return {};
    return {data + piece * stride + (within.begin - span.begin), within.size()};
  }
};

class Reducer {
 public:
  Reducer(const Channel& channel, const AllReduce& reduction)
      : channel_(channel),
        reduction_(reduction),
        flat_(reduction.operands),
        own_pieces_(
            subtrees_within({reduction.starts[channel.index()], reduction.starts[channel.index() + 1]},
                            reduction.starts.back())),
        in_shares_(flat_.bytes() * std::bit_width(static_cast<unsigned>(channel.size() - 1)) > kBytesOfRound),
        levels_(in_shares_ ? channel.plan().halving : channel.plan().doubling) {
    for (const ExchangeLevel& level : levels_) pieces_.emplace_back(level, reduction.starts);
  }

  std::vector<Buffer> run(OperandsReady ready) {
    lay_out();
    // A sender holds a message back until it is expected, so all are expected from the start.
    for (Bucket& bucket : buckets_) expect(bucket);
    std::size_t sent = 0;
    for (std::size_t next = 0; next < buckets_.size(); ++next) {
      while (sent < buckets_.size() && ready(flat_.first_before(buckets_[sent].span.end), sent == next))
        contribute(buckets_[sent++]);
      complete(buckets_[next]);
    }
    channel_.finish(others_);

    std::vector<Buffer> results;
    for (std::size_t operand = 0; operand < reduction_.operands.size(); ++operand)
      results.emplace_back(result_, result_.get() + flat_.offset(operand));
    return results;
  }

 private:
  /// A bucket at one level.
  struct Stage {
    /// This process's share of the children's pieces, and of the node's.
    Planes inbox, sums;
    /// On the way up, and on the way down.
    Transfers terms{}, results{};
  };

  struct Bucket {
    Span span;
    std::vector<Stage> stages{};

    [[nodiscard]] Span part(Share share) const {
      const auto edge = [&](double position) {
        const auto granules =
            static_cast<std::size_t>(position * static_cast<double>(ceil_div(span.size(), kSliceGranule)));
        return std::min(span.begin + granules * kSliceGranule, span.end);
      };
      return {edge(share.begin), edge(std::max(share.begin, share.end))};
    }
  };

  /// Whether the share that a process keeps lies within the one that it held, so that its own pieces need no
  /// room in the inbox. It does unless the children differ in size.
  static bool keeps_its_own(const ExchangeLevel& level) {
    return level.held.begin <= level.kept.begin && level.kept.end <= level.held.end;
  }

  [[nodiscard]] int pieces_in_inbox(std::size_t level) const {
    return pieces_[level].count() -
           (keeps_its_own(levels_[level]) ? pieces_[level].count_of(levels_[level].own_child) : 0);
  }
  [[nodiscard]] int place_in_inbox(std::size_t level, int piece) const {
    const bool is_later = piece >= pieces_[level].first_of_child[levels_[level].own_child + 1];
    return piece - (is_later ? pieces_[level].count() - pieces_in_inbox(level) : 0);
  }

  /// The pieces that this process brings to a level.
  [[nodiscard]] Planes held_for(const Bucket& bucket, std::size_t level) const {
    return level == 0 ? Planes{outbox_.get(), {0, flat_.bytes()}} : bucket.stages[level - 1].sums;
  }
  [[nodiscard]] Planes result() const { return {result_.get(), {0, flat_.bytes()}}; }

  /// A process's own pieces go out ahead of the earlier buckets' later levels, and so need a round of their
  /// own.
  static Round round_of(const ExchangeLevel& level, int child) {
    return level.bounds[child + 1] - level.bounds[child] == 1 ? Round::first : Round::second;
  }

  void lay_out() {
    const std::size_t width =
        round_up(std::clamp<std::size_t>(reduction_.bucket_bytes, 1, flat_.bytes() + 1), kAlignment);
    for (std::size_t begin = 0; begin < flat_.bytes(); begin += width)
      buckets_.push_back({{begin, std::min(begin + width, flat_.bytes())}});
    outbox_ = host_device().allocate(own_pieces_.size() * flat_.bytes());
    // A finished share arrives only after the part that it replaces has gone out.
    result_ = (in_shares_ || levels_.empty()) && own_pieces_.size() == 1
                  ? outbox_
                  : host_device().allocate(flat_.bytes());
    const auto inner_sums = [&](std::size_t level) {
      return level + 1 < levels_.size() ? pieces_[level].sums.size() : 0;
    };
    std::size_t bytes = 0;
    for (const Bucket& bucket : buckets_) {
      for (std::size_t level = 0; level < levels_.size(); ++level)
        bytes += (pieces_in_inbox(level) + inner_sums(level)) * bucket.part(levels_[level].kept).size();
    }
    room_ = host_device().allocate(bytes);
    std::byte* next = room_.get();
    for (Bucket& bucket : buckets_) {
      for (std::size_t level = 0; level < levels_.size(); ++level) {
        const Span kept = bucket.part(levels_[level].kept);
        const auto take = [&](std::size_t count) {
          return Planes{std::exchange(next, next + count * kept.size()), kept};
        };
        bucket.stages.push_back(
            {take(pieces_in_inbox(level)), level + 1 < levels_.size() ? take(inner_sums(level)) : result()});
      }
    }
  }

  void expect(Bucket& bucket) {
    for (std::size_t level = 0; level < levels_.size(); ++level) {
      Stage& stage = bucket.stages[level];
      const std::vector<int>& first = pieces_[level].first_of_child;
      for (const auto& [peer, child, share] : levels_[level].receives) {
        for (int piece = first[child]; piece < first[child + 1]; ++piece)
          channel_.receive(stage.terms, peer,
                           stage.inbox.part(place_in_inbox(level, piece), bucket.part(share)),
                           round_of(levels_[level], child));
      }
    }
    for (std::size_t level = levels_.size(); in_shares_ && level-- > 0;) {
      for (const auto& [peer, child, share] : levels_[level].sends)
        channel_.receive(level > 0 ? bucket.stages[level].results : others_, peer,
                         result().part(0, bucket.part(share)), Round::third);
    }
  }

  /// Reduces `span` of `count` sources into a piece of `into`. data(source, operand, part) says where a part
  /// starts.
  void add_up(Span span, int count, FunctionRef<const std::byte*(int, std::size_t, Span)> data,
              FunctionRef<std::int64_t(int)> start, const Planes& into, int piece) const {
    flat_.for_each_part(span, [&](std::size_t operand, Span part) {
      const DType dtype = reduction_.operands[operand].dtype;
      std::byte* const sums = into.part(piece, part).data();
      reduce_pairwise(reduction_.kind, dtype,
                      {count, [&](int source) { return data(source, operand, part); }, start},
                      static_cast<std::int64_t>(part.size() / size_of(dtype)), sums);
      // The gaps between operands travel too, and must not carry what the memory held before.
      std::memset(sums + part.size(), 0, round_up(part.end, kAlignment) - part.end);
    });
  }

  void contribute(const Bucket& bucket) {
    std::span<const Subtree> rest = reduction_.own;
    for (int piece = 0; piece < std::ssize(own_pieces_); ++piece) {
      const std::int64_t end = own_pieces_[piece].end;
      const auto count =
          static_cast<int>(std::ranges::partition_point(
                               rest, [&](const Subtree& subtree) { return subtree.terms.end <= end; }) -
                           rest.begin());
      add_up(
          bucket.span, count,
          [&](int i, std::size_t operand, Span part) {
            return rest[i].operands[operand] + (part.begin - flat_.offset(operand));
          },
          [&](int i) { return i < count ? rest[i].terms.begin : end; }, held_for(bucket, 0), piece);
      rest = rest.subspan(count);
    }
    if (!levels_.empty()) send_up(bucket, 0);
  }

  void send_up(const Bucket& bucket, std::size_t level) {
    for (const auto& [peer, child, share] : levels_[level].sends) {
      for (int piece = 0; piece < pieces_[level].count_of(child); ++piece)
        channel_.send(others_, peer, held_for(bucket, level).part(piece, bucket.part(share)),
                      round_of(levels_[level], child));
    }
  }

  void add_children(Bucket& bucket, std::size_t index) {
    const ExchangeLevel& level = levels_[index];
    const Pieces& pieces = pieces_[index];
    Stage& stage = bucket.stages[index];
    const Planes held = held_for(bucket, index);
    const int first_own = pieces.first_of_child[level.own_child];
    const int own_count = pieces.count_of(level.own_child);
    const Span common =
        bucket.part({std::max(level.held.begin, level.kept.begin), std::min(level.held.end, level.kept.end)});
    for (int piece = 0; !keeps_its_own(level) && piece < own_count; ++piece)
      std::ranges::copy(held.part(piece, common), stage.inbox.part(first_own + piece, common).begin());
    channel_.finish(stage.terms);
    const auto place_of = [&](int piece, Span part) {
      const bool is_held = keeps_its_own(level) && piece >= first_own && piece < first_own + own_count;
      return (is_held ? held.part(piece - first_own, part)
                      : stage.inbox.part(place_in_inbox(index, piece), part))
          .data();
    };
    for (int sum = 0, first = 0; sum < std::ssize(pieces.sums); ++sum) {
      const auto end = static_cast<int>(std::ranges::lower_bound(pieces.starts, pieces.sums[sum].end) -
                                        pieces.starts.begin());
      add_up(
          bucket.part(level.kept), end - first,
          [&](int i, std::size_t /*operand*/, Span part) { return place_of(first + i, part); },
          [&](int i) { return pieces.starts[first + i]; }, stage.sums, sum);
      first = end;
    }
  }

  void complete(Bucket& bucket) {
    for (std::size_t level = 0; level < levels_.size(); ++level) {
      if (level > 0) send_up(bucket, level);
      add_children(bucket, level);
    }
    for (std::size_t level = levels_.size(); in_shares_ && level-- > 0;) {
      for (const auto& [peer, child, share] : levels_[level].receives)
        channel_.send(others_, peer, result().part(0, bucket.part(share)), Round::third);
      channel_.finish(bucket.stages[level].results);
    }
  }

  const Channel& channel_;
  const AllReduce& reduction_;
  FlatForm flat_;
  std::vector<TermRange> own_pieces_;
  /// What is small goes whole to everyone, which takes half the rounds.
  bool in_shares_;
  const std::vector<ExchangeLevel>& levels_;
  /// By level.
  std::vector<Pieces> pieces_;
  // The memory comes before the transfers, which have to end first.
  Buffer result_, outbox_, room_;
  std::vector<Bucket> buckets_;
  /// The transfers that nothing but the end waits for.
  Transfers others_;
};

}  // namespace

std::vector<Buffer> all_reduce(const Channel& channel, const AllReduce& reduction, OperandsReady ready) {
  return Reducer(channel, reduction).run(ready);
}

std::vector<Buffer> all_reduce(const Channel& channel, const AllReduce& reduction) {
  return all_reduce(channel, reduction, [](std::size_t /*first*/, bool /*wait*/) { return true; });
}

}  // namespace shoal::detail
