#pragma once

#include <future>
#include <memory>
#include <vector>

#include "shoal/array.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

/// Lets some processes of a mesh read arrays whose shards lie with the others. A reader asks for a piece when
/// it needs it, and a thread of the holder answers. So nobody holds a whole array, and training can go on
/// meanwhile.
class RemoteShards {
 public:
  /// All processes make one, with arrays that are laid out alike, and only after they have finished the last.
  /// `readers` are indices of processes. The arrays must not change until `finish` returns.
  RemoteShards(Arrays arrays, const std::vector<int>& readers, const WaitLimit& wait);
  RemoteShards(const RemoteShards&) = delete;
  RemoteShards& operator=(const RemoteShards&) = delete;
  /// For a reader that has thrown: calls `finish`, and drops its error.
  ~RemoteShards();

  /// On a reader: a deferred array that equals array number `index`. One thread at a time may read these.
  [[nodiscard]] Array readable(std::size_t index) const;
  /// Tells the others that this process reads no more, and waits until no reader needs its shards.
  void finish();

 private:
  class State;
  std::shared_ptr<State> state_;
  bool is_reading_ = false;
  std::vector<std::future<void>> answering_;
};

}  // namespace shoal::detail
