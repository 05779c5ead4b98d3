// `shoal plan`: the layouts as a table, and the command for the best.

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "commands.h"
#include "output.h"

namespace shoal::cli {
namespace {

std::string rounded_size(std::int64_t bytes) { return ByteCount{bytes}.rounded(); }

std::string command_for(const tasks::PlanOptions& options, const tasks::PlanResult& result) {
  const LayoutPlan& layout = result.plan.layouts.front();
  const std::string model = to_string(options.settings.at("model"));
  std::string line = fmt::format("shoal train {} --data PATH --out DIR --devices {} --mesh {}", model,
                                 result.devices / options.hosts, layout.mesh.sizes());
  if (models::preset(model).usual_vocabulary > 0 && options.outputs == 0) line += " --init MODEL_FOLDER";
  if (layout.mesh.zero != Zero::none) line += " --zero " + layout.mesh.zero.name();
  line +=
      fmt::format(" --batch {} --shards {}{}", result.batch, layout.shards, layout.remat ? " --remat" : "");
  constexpr std::array kGivenAbove{"model", "mesh", "zero", "batch", "shards", "remat"};
  for (const auto& [name, value] : options.settings) {
    if (std::ranges::count(kGivenAbove, name) == 0) line += fmt::format(" --{}={}", name, to_string(value));
  }
  if (options.device_memory.bytes > 0) line += " --device-memory " + options.device_memory.exact();
  return options.hosts == 1
             ? line
             : fmt::format("shoal launch -n 1 --nodes {} --coordinator HOST:PORT -- {}", options.hosts, line);
}

std::string name_of(const LayoutPlan& layout) {
  return layout.mesh.sizes() + (layout.mesh.zero == Zero::none ? "" : " zero=" + layout.mesh.zero.name());
}

void print_table(const Plan& plan) {
  const auto or_dash = [](std::int64_t count) { return count > 0 ? std::to_string(count) : "-"; };
  TextTable rows{{"", "", "", "", "", "", "", "", "", "largest", "sent", "", "", "saturated at", ""},
                 {"layout", "shards", "remat", "params", "grads", "optimizer", "activations", "total", "fits",
                  "batch", "per step", "step", "scaling", "all-reduce", "server"}};
  for (const LayoutPlan& layout : plan.layouts) {
    rows.push_back({name_of(layout), std::to_string(layout.shards), layout.remat ? "yes" : "no",
                    rounded_size(layout.parameter_bytes), rounded_size(layout.gradient_bytes),
                    rounded_size(layout.optimizer_bytes), rounded_size(layout.activation_bytes),
                    rounded_size(layout.total_bytes()), layout.fits ? "yes" : "no",
                    or_dash(layout.largest_batch), rounded_size(layout.bytes_per_step),
                    layout.step_seconds < 1 ? fmt::format("{:.3g} ms", layout.step_seconds * 1e3)
                                            : fmt::format("{:.1f} s", layout.step_seconds),
                    fmt::format("{:.0f}%", 100 * layout.scaling), or_dash(layout.all_reduce_saturation),
                    or_dash(layout.server_saturation)});
  }
  print_result(format_table(rows));
}

}  // namespace

void plan(const tasks::PlanOptions& options, bool json) {
  const tasks::PlanResult result = tasks::plan(options, {.log = print_log});
  if (json) {
    for (const tasks::Figures& layout : result.layouts) print_figures(layout, /*json=*/true);
    return;
  }
  const Plan& plan = result.plan;
  print_result(fmt::format("{} with {} and {}, in batches of {}, on {} in {}.\n",
                           to_string(options.settings.at("model")), count_of(result.parameters, "parameter"),
                           count_of(result.outputs, "output"), result.batch,
                           count_of(result.devices, "device"), count_of(options.hosts, "host")));
  print_result(fmt::format(
      "Each device does {:.0f} GFLOP/s ({}) and moves {:.1f} GB/s ({}); each host has {:.3g} Gbit/s.\n",
      plan.rates.flops / 1e9, options.gflops > 0 ? "given" : "measured here", plan.rates.memory_bytes / 1e9,
      options.memory_bandwidth.bytes > 0 ? "given" : "measured here", plan.rates.network_bytes * 8 / 1e9));
  print_result("All figures are predictions. Memory is that of the fullest device.\n\n");
  print_table(plan);
  const LayoutPlan& best = plan.layouts.front();
  if (!best.fits) {
    refuse("no layout fits. The smallest is {}, with {} on a device. Give that much, or more devices.",
           name_of(best), rounded_size(best.total_bytes()));
  }
  if (result.batch < result.devices) {
    print_result(fmt::format("\nA batch of {} leaves replicas without an example. Try --batch {}.\n",
                             result.batch, result.efficient_batch));
  }
  print_result(fmt::format("\nThe fastest that fits{}:\n{}\n",
                           options.hosts > 1 ? ", to run on each host" : "", command_for(options, result)));
}

}  // namespace shoal::cli
