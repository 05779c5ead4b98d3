#include <chrono>
#include <future>
#include <thread>

#include "base/fail.h"
#include "base/team.h"
#include "base/topology.h"
#include "shoal/evaluation.h"

namespace shoal::detail {
namespace {

Arrays read_abandonably(std::function<Arrays()> read, const CancellationToken& token) {
  std::packaged_task<Arrays()> task([read = std::move(read)] {
    unpin_this_thread();
    Arrays examples;
    // As a part of a launch, a pmap in `read` is refused, and does not wait for the devices that wait for it.
    run_together({}, {}, [&](int /*task*/) { examples = read(); });
    return examples;
  });
  std::future<Arrays> examples = task.get_future();
  std::thread(std::move(task)).detach();
  // A read that is only slow may finish, since a cancelled job may need the step to reach a checkpoint.
  constexpr std::chrono::milliseconds kPoll{100};
  for (int polls_left = 10; examples.wait_for(kPoll) != std::future_status::ready;) {
    if (token.cancelled() && --polls_left == 0)
      fail<Cancelled>("cancelled while waiting for a source's function.");
  }
  return examples.get();
}

}  // namespace

data::Source<Arrays> abandonable(data::Source<Arrays> source, const CancellationToken& token) {
  source.read = [read = std::move(source.read), token](data::Indices indices) {
    return read_abandonably([read, own = std::vector(indices.begin(), indices.end())] { return read(own); },
                            token);
  };
  if (!source.draw) return source;
  source.draw = [draw = std::move(source.draw), token](data::Indices indices, data::Seeds seeds) {
    return read_abandonably(
        [draw, own = std::vector(indices.begin(), indices.end()),
         own_seeds = std::vector(seeds.begin(), seeds.end())] { return draw(own, own_seeds); },
        token);
  };
  return source;
}

}  // namespace shoal::detail
