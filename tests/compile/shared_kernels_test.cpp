// A device that has finished its shard joins the kernel of another.

#include <atomic>
#include <chrono>

#include <gtest/gtest.h>

#include "base/signal.h"
#include "ops/op.h"
#include "shoal/core.h"

namespace shoal::detail {
namespace {

/// Has a task for each element, and they wait for each other. It gives how many met.
class Meeting final : public Kernel {
 public:
  explicit Meeting(std::int64_t tasks) : tasks_(tasks) {}

  void run(const KernelCall& call) const override {
    std::atomic<int> arrived = 0;
    Signal changed;
    call.context.team.parallel_for(tasks_, [&](std::int64_t /*task*/) {
      ++arrived;
      changed.notify();
      changed.wait([&] { return arrived == tasks_; }, {.timeout = std::chrono::seconds(30)},
                   [] { return std::string("a second thread"); });
    });
    *call.output<std::int32_t>(0) = arrived;
  }

 private:
  std::int64_t tasks_;
};

const Op& kMeet = define_op({
    .name = "meet",
    .infer = [](const Attributes& /*attributes*/, const Types& /*inputs*/) { return Types{{DType::i32}}; },
    .kernel = [](const KernelSpec& spec,
                 const Backend& /*backend*/) { return std::make_unique<Meeting>(spec.inputs[0].size()); },
});

TEST(ShardSum, ADeviceThatIsDoneJoinsTheKernelOfAnother) {
  if (devices().size() < 2 || devices()[0].threads() > 1 || usable_cores() < 2)
    GTEST_SKIP() << "this needs two devices of one thread, with a core each";
  const auto meet =
      shard_sum([](const Array& /*shared*/, const Array& rows) { return call(kMeet, {}, {rows}); },
                {.shards = 2, .devices = {devices()[0], devices()[1]}});
  EXPECT_EQ(meet(zeros({}), zeros({3})).item<int>(), 3);
}

}  // namespace
}  // namespace shoal::detail
