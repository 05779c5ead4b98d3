#pragma once

// Who talks to whom in a collective. The processes form a tree: those of a host first, and then the hosts. A
// node has two children, or three where that splits it more evenly. So a process has a few partners on each
// level, and the levels grow with the logarithm of the processes.

#include <span>
#include <vector>

namespace shoal::detail {

/// A part of a buffer, in shares of its length.
struct Share {
  double begin = 0, end = 0;
};

/// What one process does at one node of the tree.
struct ExchangeLevel {
  struct Edge {
    int peer;
    /// The child that the data comes from.
    int child;
    Share share;
  };

  /// The first process of each child, and the end of the last.
  std::vector<int> bounds;
  int own_child = 0;
  /// What this process has of its child's result, and what it is to have of the node's.
  Share held{}, kept{};
  std::vector<Edge> sends{}, receives{};
};

/// Both lists start at the lowest node.
struct ExchangePlan {
  /// Recursive halving: each level leaves a process a smaller share. Run backwards, it spreads the result.
  std::vector<ExchangeLevel> halving;
  /// Recursive doubling: every process gets all of each node's result, which takes half the rounds.
  std::vector<ExchangeLevel> doubling;
};

/// `hosts` has a number for each process, which is equal for neighbours on one host.
ExchangePlan plan_exchange(std::span<const int> hosts, int self);

/// The binomial tree in which process 0 spreads a message, or gathers one.
inline int parent_in_broadcast(int index) { return index & (index - 1); }
/// The largest subtree comes first. That of a child ends at the child before it, or where its parent's does.
std::vector<int> children_in_broadcast(int index, int size);

}  // namespace shoal::detail
