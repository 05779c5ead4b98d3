#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include <fmt/ranges.h>

#include "shoal/core.h"
#include "shoal/deferred.h"
#include "shoal/distributed.h"
#include "tasks/hardware.h"
#include "tasks/profile.h"
#include "tasks/timing.h"
#include "tasks/training.h"

namespace shoal::tasks {
namespace {

constexpr std::int64_t kRegressionBatch = 128;
/// Enough that a step finds its examples in memory rather than in a cache, as in a real run.
constexpr std::int64_t kBatchesOfData = 32;

struct Measurement {
  Timing timing;
  int shards = 0;
};

std::string workload_of(const BenchOptions& options) {
  return Choices({.settings = options.settings}).text("model");
}
std::string trace_file(const BenchOptions& options) { return workload_of(options) + "-trace.json"; }

/// The profile takes steps of its own, so that it neither slows the timed ones nor sees the first.
Measurement measure(const std::function<void()>& step, const BenchOptions& options, int shards,
                    const Log& log) {
  const Timing timing = time_steps(step, options.seconds);
  if (options.profile) {
    const Profiler profiler;
    time_steps(step, options.seconds);
    if (process_index() == 0) report_profile(profiler, trace_file(options), log);
  }
  return {timing, shards};
}

struct Line {
  Array weight, bias;
  SHOAL_FIELDS(weight, bias)
};

Array line_loss(const Line& line, const Array& x, const Array& y) {
  return mean(square(line.weight * x + line.bias - y));
}

/// Measures the cost of a call to pmap, since the arithmetic is next to nothing.
Measurement time_regression(const BenchOptions& options, const std::vector<Device>& devices,
                            const WaitLimit& wait, const Log& log) {
  const auto count = static_cast<int>(devices.size());
  for (const auto& [name, value] : options.settings) {
    if (name != "model") fail("linreg has no settings. Leave --{} out.", name);
  }
  if (process_count() > 1) fail("linreg times the devices of one process. Run it without a launcher.");
  if (kRegressionBatch % count != 0) {
    fail("linreg cannot share {} examples evenly among {} devices. Pass a --devices that divides it.",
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
  return measure(step, options, count, log);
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
  const Array pixels = Array::build(DType::u8, {count, spec.input[0], spec.input[1], spec.input[2]},
                                    [&](std::span<std::byte> bytes) { words.read(DType::u32, bytes); });
  return data::from_arrays(data::Examples{pixels, random::randint(keys[1], {count}, 0, outputs)});
}

Measurement time_training(const BenchOptions& options, const std::vector<Device>& devices,
                          const WaitLimit& wait, const Log& log) {
  RunSettings settings = settings_without_data(options.settings);
  SavedModel model{settings.spec};
  model.initialize(0);
  // Trained weights come in 16 bits, and under LoRA they stay so.
  if (model.spec.lora.rank > 0) {
    NamedArrays weights = tree_to_named(model.network);
    Arrays leaves;
    for (const std::string& path : tree_paths(model.network)) {
      const Array& x = weights.at(path);
      leaves.push_back(x.ndim() == 2 && !nn::is_lora_path(path) ? deferred_astype(x, DType::bf16) : x);
    }
    model.network = tree_unflatten(model.network, std::move(leaves));
  }
  const data::Source<data::Examples> source =
      random_examples(model.spec, kBatchesOfData * settings.trainer.batch);
  // The peaks are those of training alone.
  for (const Device& device : devices) device.limit_memory(device.memory().limit);
  settings.trainer.devices = devices;
  settings.trainer.log = log;
  settings.trainer.wait = wait;
  NetworkTrainer trainer = make_trainer(model, settings, source);
  model.network = {};
  return measure([&] { trainer.step(); }, options, trainer.shards(), log);
}

}  // namespace

Figures bench(const BenchOptions& options, const Observer& observer) {
  const std::vector<std::string> presets = models::preset_names();
  if (const std::string name = workload_of(options);
      name != "linreg" && std::ranges::count(presets, name) == 0)
    fail("there is no workload \"{}\". Choose linreg, or one of {}.", name, fmt::join(presets, ", "));
  if (options.profile) check_output(trace_file(options), kTraceKind);
  join_job(options.hardware, observer.log);
  const DeviceLease lease(options.hardware, Choices({.settings = options.settings}).mesh_devices());
  const std::vector<Device>& devices = lease.devices();
  const auto [timing, shards] = (workload_of(options) == "linreg" ? time_regression : time_training)(
      options, devices, lease.wait(observer.cancellation()), observer.log);
  std::int64_t own_peak = 0;
  for (const Device& device : devices) own_peak = std::max(own_peak, device.memory().peak);
  const Array peak = max(distributed::all_gather(array({own_peak})));
  if (process_index() != 0) return {};
  return {{"workload", workload_of(options)},
          {"workers", process_count()},
          {"devices", std::ssize(devices)},
          {"threads", devices.front().threads()},
          {"shards", shards},
          {"step_ms", timing.median_step_seconds * 1e3},
          {"first_step_s", timing.first_step_seconds},
          {"peak_rss_mib", peak_rss_mib()},
          {"peak_device_bytes", peak.item<std::int64_t>()}};
}

}  // namespace shoal::tasks
