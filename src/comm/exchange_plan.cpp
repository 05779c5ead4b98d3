#include "comm/exchange_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace shoal::detail {
namespace {

/// Where the children of `count` items start, and the end. They start on multiples of a power of two, as the
/// subtrees of a sum do, so that with even shards each child has few partial sums to send.
std::vector<int> cut_evenly(int count) {
  const auto width = static_cast<int>(std::bit_floor(static_cast<unsigned>(4 * count / 7)));
  std::vector<int> bounds{0, width};
  if ((count + (width - 1) / 2) / width > 2) bounds.push_back(2 * width);
  bounds.push_back(count);
  return bounds;
}

Share overlap(Share a, Share b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
bool is_empty(Share share) { return share.begin >= share.end; }

class ExchangePlanner {
 public:
  ExchangePlanner(std::span<const int> hosts, int self)
      : hosts_(hosts), self_(self), shares_(hosts.size(), {0, 1}) {}

  ExchangePlan run() {
    plan_node(0, static_cast<int>(hosts_.size()));
    return std::move(plan_);
  }

 private:
  /// Between hosts if the processes span several.
  [[nodiscard]] std::vector<int> children_of(int first, int end) const {
    std::vector<int> starts{first};
    for (int process = first + 1; process < end; ++process) {
      if (hosts_[process] != hosts_[process - 1]) starts.push_back(process);
    }
    if (starts.size() == 1) {
      starts.resize(end - first);
      std::iota(starts.begin(), starts.end(), first);
    }
    std::vector<int> bounds = cut_evenly(static_cast<int>(starts.size()));
    starts.push_back(end);
    for (int& bound : bounds) bound = starts[bound];
    return bounds;
  }

  /// Gives the processes that have a share of the node's result, in the order of their shares.
  std::vector<int> plan_node(int first, int end) {
    if (end - first == 1) return {first};
    const std::vector<int> bounds = children_of(first, end);
    std::vector<std::vector<int>> holders;
    for (std::size_t child = 0; child + 1 < bounds.size(); ++child)
      holders.push_back(plan_node(bounds[child], bounds[child + 1]));

    // Each share of the child with the fewest is divided among the children. The rest of a larger child get
    // none.
    const std::vector<Share> before(shares_.begin() + first, shares_.begin() + end);
    std::fill(shares_.begin() + first, shares_.begin() + end, Share());
    const std::vector<int>& guide = *std::ranges::min_element(holders, {}, &std::vector<int>::size);
    std::vector<int> keepers;
    for (std::size_t place = 0; place < guide.size(); ++place) {
      const auto edge = [&, whole = before[guide[place] - first]](std::size_t child) {
        return std::lerp(whole.begin, whole.end,
                         static_cast<double>(child) / static_cast<double>(holders.size()));
      };
      for (std::size_t child = 0; child < holders.size(); ++child)
        shares_[keepers.emplace_back(holders[child][place])] = {edge(child), edge(child + 1)};
    }
    if (first <= self_ && self_ < end) add_levels(bounds, before);
    return keepers;
  }

  void add_levels(const std::vector<int>& bounds, const std::vector<Share>& before) {
    const auto child_of = [&](int process) {
      return static_cast<int>(std::ranges::upper_bound(bounds, process) - bounds.begin()) - 1;
    };
    const int own = child_of(self_);
    // In doubling, a process gets a child's result from the one that has the same place there.
    const auto source_in = [&](int child, int process) {
      return bounds[child] + (process - bounds[child_of(process)]) % (bounds[child + 1] - bounds[child]);
    };
    ExchangeLevel halving{bounds, own, before[self_ - bounds.front()], shares_[self_]};
    ExchangeLevel doubling{bounds, own, {0, 1}, {0, 1}};
    for (int peer = bounds.front(); peer < bounds.back(); ++peer) {
      if (peer == self_) continue;
      const int child = child_of(peer);
      if (const Share out = overlap(halving.held, shares_[peer]); !is_empty(out))
        halving.sends.push_back({peer, own, out});
      if (const Share in = overlap(halving.kept, before[peer - bounds.front()]); !is_empty(in))
        halving.receives.push_back({peer, child, in});
      if (child != own && source_in(own, peer) == self_) doubling.sends.push_back({peer, own, {0, 1}});
      if (child != own && source_in(child, self_) == peer) doubling.receives.push_back({peer, child, {0, 1}});
    }
    plan_.halving.push_back(std::move(halving));
    plan_.doubling.push_back(std::move(doubling));
  }

  std::span<const int> hosts_;
  int self_;
  /// By process: what it has of the highest node that is planned so far.
  std::vector<Share> shares_;
  ExchangePlan plan_;
};

}  // namespace

ExchangePlan plan_exchange(std::span<const int> hosts, int self) {
  return ExchangePlanner(hosts, self).run();
}

std::vector<int> children_in_broadcast(int index, int size) {
  std::vector<int> children;
  for (int step = 1; index + step < size && (index & step) == 0; step *= 2)
    children.insert(children.begin(), index + step);
  return children;
}

}  // namespace shoal::detail
