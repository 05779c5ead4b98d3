// The table of the Trainer's settings. A new one is a field of TrainerOptions, a row here, and its use.

#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "shoal/trainer.h"

namespace shoal {
namespace {

constexpr SettingRole kIdentity = SettingRole::identity;
constexpr SettingRole kInvocation = SettingRole::invocation;

SettingsTable<Mesh> mesh_settings() {
  SettingsTable<Mesh> table;
  table.add(
      {{{.changes_step_time = true},
        "mesh",
        "AXES",
        "Such as data=2,tensor=2,pipe=2. A pipeline's micro-batches are the shards",
        ""},
       [](Mesh& mesh, const GivenSetting& given) {
         if (const std::string text = to_string(given.value); !text.empty()) mesh.parse_sizes(text);
       },
       [](const Mesh& mesh) { return mesh.data == 0 && mesh.tensor * mesh.pipe == 1 ? "" : mesh.sizes(); }});
  return table
      .add("zero", "WHAT", &Mesh::zero, "What the replicas share out: none, optimizer, or parameters too",
           {.changes_step_time = true})
      .add("schedule", "1f1b|gpipe", &Mesh::schedule, "The order of a pipeline's passes",
           {.changes_step_time = true});
}

SettingsTable<LocalOptions> local_settings() {
  const std::vector<std::string> local{"strategy", "local"};
  return SettingsTable<LocalOptions>()
      .add("local-steps", "H", &LocalOptions::steps, "local: steps between averages",
           {.least = 1, .role = kIdentity, .only_with = local})
      .add("outer-lr", "R", &LocalOptions::outer_learning_rate, "local: the rate of the outer step",
           {.role = kIdentity, .only_with = local})
      .add("outer-momentum", "R", &LocalOptions::outer_momentum, "local: the outer step's Nesterov momentum",
           {.role = kIdentity, .only_with = local});
}

SettingsTable<ParameterServerOptions> parameter_server_settings() {
  using Options = ParameterServerOptions;
  const std::vector<std::string> servers{"strategy", "ps-async", "ps-sync"};
  return SettingsTable<Options>()
      .add("max-staleness", "N", &Options::max_staleness, "ps-async: refuse a gradient over N updates old",
           {.least = -1, .only_with = {"strategy", "ps-async"}, .default_text = "-1, no bound"})
      .add("backups", "N", &Options::backups, "ps-sync: a step waits for all workers but N",
           {.only_with = {"strategy", "ps-sync"}})
      .add("replicas", "1|2", &Options::replicas, "ps: how many servers hold each shard",
           {.least = 1, .only_with = servers})
      .add("snapshot-every", "N", &Options::snapshot_every, "ps: steps between snapshots",
           {.least = 1, .only_with = servers});
}

}  // namespace

const EnumNames& names_of(TrainingStrategy /*any*/) {
  static const EnumNames kNames{"strategy", {"sync", "local", "ps-async", "ps-sync"}};
  return kNames;
}

GradientCompression::GradientCompression(const std::string& text) : text_(text) {
  const auto has_amount_after = [&](std::string_view prefix) {
    const char* const end = text.data() + text.size();
    return text.starts_with(prefix) &&
           std::from_chars(text.data() + prefix.size(), end, amount_) == std::from_chars_result{end, {}};
  };
  constexpr double kHighestRank = 256;
  if (text == "fp16") kind_ = Kind::fp16;
  if (text == "bf16") kind_ = Kind::bf16;
  if (has_amount_after("topk:") && amount_ > 0 && amount_ <= 1) kind_ = Kind::topk;
  if (has_amount_after("powersgd:") && amount_ >= 1 && amount_ <= kHighestRank &&
      amount_ == std::floor(amount_))
    kind_ = Kind::powersgd;
  if (kind_ != Kind::none || text == "none") return;
  detail::fail(
      "compress is \"{}\". Choose none, fp16, bf16, topk:FRACTION with a fraction up to 1, such as "
      "topk:0.01, "
      "or powersgd:RANK with a rank from 1 to {}, such as powersgd:4.",
      text, kHighestRank);
}

const SettingsTable<TrainerOptions>& trainer_settings() {
  using Options = TrainerOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .add("out", "DIR", &Options::out, "The run folder", {.role = kInvocation})
          .add("resume", "", &Options::resume, "Continue the run in the folder, or start it",
               {.role = kInvocation})
          .add("overwrite", "", &Options::overwrite, "Remove the run in the folder, and start again",
               {.role = kInvocation})
          .add("stop-after", "N", &Options::stop_after, "End after this step, as if interrupted",
               {.least = 1, .role = kInvocation})
          .add("min-shard-examples", "N", &Options::min_shard_examples,
               "The fewest examples in a default shard", {.least = 1, .role = kInvocation})
          .group("Training")
          .add("steps", "N", &Options::steps, "Train for N steps", {.least = 1})
          .add("epochs", "E", &Options::epochs, "Train for E passes over the data", {.least = 1})
          .add("batch", "B", &Options::batch, "Examples per step, over all devices",
               {.least = 1, .role = kIdentity, .changes_step_time = true})
          .add("shards", "V", &Options::shards,
               "Parts per batch; the result depends on this, not on the devices",
               {.least = 1, .role = kIdentity, .changes_step_time = true})
          .add("seed", "S", &Options::seed,
               "Decides data order and dropout, and a built-in model's first weights", {.role = kIdentity})
          .add("frozen", "PATH,...", &Options::frozen, "Parts that stay as they are, such as tokens,blocks.0",
               {.role = kIdentity, .changes_step_time = true})
          .add("adapters-only", "", &Options::adapters_only, "Train and store only the adapters of LoRA",
               {.role = SettingRole::invocation})
          .add("remat", "", &Options::remat, "Compute each block again in the backward pass, to save memory",
               {.changes_step_time = true})
          .add("patience", "N", &Options::patience,
               "Stop after N validations without gain, and keep the best weights", {.default_text = "never"})
          .add("monitor", "METRIC", &Options::monitor,
               "What --patience follows: loss, accuracy, min:NAME or max:NAME",
               {.role = kIdentity, .default_text = "loss"})
          .group("Models too big for one device (see shoal plan)")
          .include(mesh_settings(), &Options::mesh)
          .group("Several workers (see shoal launch)")
          .add("strategy", "NAME", &Options::strategy,
               "sync steps together, local averages now and then; ps-async and ps-sync use servers",
               {.role = kIdentity})
          .add("compress", "KIND", &Options::compress, "none, fp16, bf16, topk:FRACTION or powersgd:RANK",
               {.role = kIdentity, .changes_step_time = true})
          .include(local_settings(), &Options::local)
          .include(parameter_server_settings(), &Options::servers)
          .add("bucket-bytes", "N", &Options::bucket_bytes, "How much of the gradient is sent at a time",
               {.least = 1, .changes_step_time = true})
          .add("balance", "", &Options::balance, "Move shards to faster workers; =false turns it off",
               {.changes_step_time = true})
          .group("Records")
          .add("checkpoint-every", "N", &Options::checkpoint_every, "Steps between checkpoints",
               {.default_text = "a minute"})
          .add("log-every", "N", &Options::log_every, "Steps between lines of metrics.jsonl", {.least = 1})
          .add("eval-every", "N", &Options::eval_every, "Steps between validations",
               {.default_text = "only at the end"});
  return kTable;
}

}  // namespace shoal
