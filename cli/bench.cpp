#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <utility>

#include <sys/resource.h>

#include "built_in.h"
#include "commands.h"
#include "output.h"
#include "shoal/core.h"
#include "values.h"

namespace shoal::cli {
namespace {

constexpr std::int64_t kRegressionBatch = 128;
constexpr std::int64_t kImageSide = 28;
constexpr std::int32_t kImageClasses = 10;
constexpr std::int32_t kVocabularySize = 65;
/// Enough that a step finds its examples in memory rather than in a cache, as in a real run.
constexpr std::int64_t kBatchesOfData = 32;
constexpr int kWarmUpSteps = 4;
constexpr std::size_t kFewestTimedSteps = 5;

struct Timing {
  double first_step_seconds = 0, median_step_seconds = 0;
  int shards = 0;
};

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Timing time_steps(const std::function<void()>& step, double seconds, int shards) {
  const double first = seconds_of(step);
  for (int i = 0; i < kWarmUpSteps; ++i) step();
  std::vector<double> times;
  for (double total = 0; total < seconds || times.size() < kFewestTimedSteps; total += times.back()) {
    times.push_back(seconds_of(step));
  }
  const auto middle = times.begin() + std::ssize(times) / 2;
  std::ranges::nth_element(times, middle);
  return {first, *middle, shards};
}

struct Line {
  Array weight, bias;
  SHOAL_FIELDS(weight, bias)
};

Array line_loss(const Line& line, const Array& x, const Array& y) {
  return mean(square(line.weight * x + line.bias - y));
}

/// Measures the cost of a call to pmap, since the arithmetic is next to nothing.
Timing time_regression(const BenchArguments& arguments, const std::vector<Device>& devices,
                       const WaitLimit& wait) {
  const auto count = static_cast<int>(devices.size());
  if (arguments.shards != 0) refuse("linreg has one shard per device. Leave --shards out.");
  if (kRegressionBatch % count != 0) {
    refuse("linreg cannot share {} examples evenly among {} devices. Pass a --devices that divides it.",
           kRegressionBatch, count);
  }
  const auto update = pmap(
      [](const Line& line, const Array& x, const Array& y) {
        const auto [loss, gradient] = pmean(value_and_grad(&line_loss)(line, x, y), "data");
        const auto descend = [](const Array& value, const Array& slope) { return value - 0.005 * slope; };
        return std::pair{tree_map(descend, line, gradient), loss};
      },
      {.axis_name = "data",
       .out_axes = {0, 0, kBroadcast},
       .donate_argnums = {0},
       .devices = devices,
       .wait = wait});
  const Array inputs = random::normal(random::key(0), {kRegressionBatch, 1});
  const Array x = shard(inputs, devices);
  const Array y = shard(2 * inputs - 1, devices);
  Line line = replicate(Line{zeros({}), zeros({})}, devices);
  const auto step = [&] {
    auto [next, loss] = update(line, x, y);
    line = std::move(next);
    if (!std::isfinite(loss.item<float>())) throw Diverged("linreg: the loss is not finite.");
  };
  return time_steps(step, arguments.seconds, count);
}

/// Random examples with the dtypes that the file readers give.
data::Source<data::Examples> random_examples(const models::Spec& spec, std::int64_t count) {
  const Array keys = random::split(random::key(0));
  const auto outputs = static_cast<std::int32_t>(spec.outputs);
  if (spec.reads_text()) {
    const Array tokens = random::randint(keys[0], {count, spec.context + 1}, 0, outputs);
    return data::from_arrays(data::Examples{slice_in_dim(tokens, 0, spec.context, 1),
                                            slice_in_dim(tokens, 1, spec.context + 1, 1)});
  }
  // Four pixels from each word, so that making the data does not set the peak of memory.
  const Array words = random::bits(keys[0], {count, element_count(spec.input) / 4});
  const Array pixels = Array::build(DType::u8, {count, kImageSide, kImageSide, 1},
                                    [&](std::span<std::byte> bytes) { words.read(DType::u32, bytes); });
  return data::from_arrays(data::Examples{pixels, random::randint(keys[1], {count}, 0, outputs)});
}

Timing time_training(const BenchArguments& arguments, const std::vector<Device>& devices,
                     const WaitLimit& wait) {
  const auto [sizes, recipe, fine_tuning_rate] = models::preset(arguments.workload);
  BuiltIn model{sizes};
  if (!sizes.reads_text()) model.spec.input = {kImageSide, kImageSide, 1};
  model.spec.outputs = sizes.reads_text() ? kVocabularySize : kImageClasses;
  model.network = models::Network::init(random::key(0), model.spec);
  const data::Source<data::Examples> source = random_examples(model.spec, kBatchesOfData * recipe.batch);
  NetworkTrainer trainer =
      make_trainer(model, recipe, source, {.shards = arguments.shards, .devices = devices, .wait = wait});
  model.network = {};
  return time_steps([&] { trainer.step(); }, arguments.seconds, trainer.shards());
}

std::int64_t peak_rss_mib() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

}  // namespace

void bench(const BenchArguments& arguments, const Hardware& hardware) {
  const std::vector<Device> devices = hardware.start();
  const Timing timing =
      (arguments.workload == "linreg" ? time_regression : time_training)(arguments, devices, hardware.wait());
  print_figures({{"workload", arguments.json ? '"' + arguments.workload + '"' : arguments.workload},
                 {"devices", std::to_string(devices.size())},
                 {"threads", std::to_string(devices.front().threads())},
                 {"shards", std::to_string(timing.shards)},
                 {"step_ms", figure(timing.median_step_seconds * 1e3)},
                 {"first_step_s", figure(timing.first_step_seconds)},
                 {"peak_rss_mib", std::to_string(peak_rss_mib())}},
                arguments.json);
}

}  // namespace shoal::cli
