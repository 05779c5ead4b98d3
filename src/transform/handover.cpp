#include "transform/handover.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace shoal::detail {

void Handover::begin(std::size_t lane, std::vector<std::size_t> steps_until_outputs) {
  lanes_[lane].steps_until_outputs = std::move(steps_until_outputs);
  publish(lanes_[lane], lanes_[lane].steps_until_outputs.size());
  advance(lane, 0);
}

void Handover::advance(std::size_t lane, std::size_t steps_done) {
  Lane& own = lanes_[lane];
  std::size_t first = own.written_from;
  while (first > 0 && own.steps_until_outputs[first - 1] <= steps_done) --first;
  publish(own, first);
}

void Handover::publish(Lane& lane, std::size_t written_from) {
  const std::size_t before = lane.written_from.exchange(written_from);
  const std::size_t wanted = wanted_;
  if (written_from <= wanted && wanted < before) changed_.notify();
}

void Handover::give_up() {
  given_up_ = true;
  changed_.notify();
}

void Handover::await_beginning() { is_written(kNotBegun - 1, true); }

bool Handover::is_written(std::size_t first, bool wait) {
  const auto written = [&] {
    return std::ranges::all_of(lanes_, [&](const Lane& lane) { return lane.written_from <= first; });
  };
  if (!wait) return written();
  wanted_ = first;
  changed_.wait([&] { return given_up_ || written(); }, limit_,
                [] { return std::string("a shard of this process"); });
  if (given_up_) fail<Error>("a shard of this process failed.");
  return true;
}

}  // namespace shoal::detail
