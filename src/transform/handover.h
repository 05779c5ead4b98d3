#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include "base/signal.h"

namespace shoal::detail {

/// Lets one thread take the outputs of programs that still run on others, the last outputs first.
class Handover {
 public:
  Handover(std::size_t programs, const WaitLimit& limit) : lanes_(programs), limit_(limit) {}

  /// From the thread of `lane`, whose outputs have their memory now. See `Program::steps_until_outputs`.
  void begin(std::size_t lane, std::vector<std::size_t> steps_until_outputs);
  void advance(std::size_t lane, std::size_t steps_done);
  /// Makes the taker throw, since some outputs will never come.
  void give_up();

  /// Returns once every lane has begun.
  void await_beginning();
  /// See `OperandsReady`.
  bool is_written(std::size_t first, bool wait);

 private:
  static constexpr std::size_t kNotBegun = std::numeric_limits<std::size_t>::max();

  struct alignas(64) Lane {
    std::vector<std::size_t> steps_until_outputs;
    std::atomic<std::size_t> written_from = kNotBegun;
  };

  void publish(Lane& lane, std::size_t written_from);

  std::vector<Lane> lanes_;
  const WaitLimit& limit_;
  /// The taker is woken only for what it waits for, since it may share a core with a lane.
  std::atomic<std::size_t> wanted_ = kNotBegun - 1;
  std::atomic<bool> given_up_ = false;
  Signal changed_;
};

}  // namespace shoal::detail
