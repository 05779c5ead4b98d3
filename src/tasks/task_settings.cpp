// The tables that give each task its flags and keywords.

#include "tasks/run_settings.h"

namespace shoal {

const EnumNames& serve::names_of(Combine /*any*/) {
  static const EnumNames kNames{"combine", {"mean", "vote"}};
  return kNames;
}

namespace tasks {
namespace {

constexpr const char* kDeviceMemoryHelp = "The most that each device may hold, such as 4GiB";
constexpr const char* kDeviceTimeout =
    "The longest wait for a device (default: 1800), or in a job for a heartbeat (30)";
const SettingTraits kRequired{.is_required = true};
const SettingTraits kOperand{.is_positional = true, .is_required = true};

bool outside_jobs(SettingInfo& row) { return row.name != "min-workers"; }

/// Adds the settings of a run, which stay by name in `Options::settings`, since their defaults are not known
/// yet.
template <class Options>
void include_run_settings(SettingsTable<Options>& table, bool only_of_a_step) {
  for (const auto& inner : run_settings().rows()) {
    if (only_of_a_step && !inner.changes_step_time) continue;
    const auto parse = [&inner](Options& options, const GivenSetting& given) {
      RunSettings checked;
      inner.parse(checked, given);
      options.settings[inner.name] = given.value;
    };
    const auto get = [&inner](const Options& options) {
      return options.settings.contains(inner.name) ? options.settings.at(inner.name) : std::string();
    };
    typename SettingsTable<Options>::Row row{static_cast<const SettingInfo&>(inner), parse, get};
    row.is_required = only_of_a_step && row.is_positional;
    table.add(std::move(row));
  }
}

SettingsTable<ModelChoice> model_choice_settings() {
  return SettingsTable<ModelChoice>()
      .add("model", "DIR", &ModelChoice::folders, "A run or a sweep. Several make an ensemble", kOperand)
      .group("Ensembles")
      .add("best", "K", &ModelChoice::best, "Take the K best trials of a sweep",
           {.least = 1, .default_text = "1"})
      .add("combine", "mean|vote", &ModelChoice::combine, "How the members' answers become one")
      .add("between-graph", "", &ModelChoice::between_graph,
           "Give each member a process, and answer without one that is dead or slow")
      .add("member-timeout", "SECONDS", &ModelChoice::member_timeout, "How long to wait for a slow member",
           {.default_text = "1"})
      .add("cluster", "FILE", &ModelChoice::cluster, "Compute on its job \"worker\"; see shoal server");
}

SettingsTable<models::TextRequest> text_settings() {
  using Text = models::TextRequest;
  SettingsTable<Text> table;
  table.add("prompt", "TEXT", &Text::prompt, "How the text starts")
      .add("length", "N", &Text::length, "The most tokens to add")
      .add("temperature", "T", &Text::temperature, "Lower is tamer; 0 takes the likeliest",
           {.default_text = "the model's, or 1"})
      .add("top-k", "K", &Text::top_k, "Draw among the K likeliest tokens only",
           {.default_text = "the model's, or all"})
      .add("top-p", "P", &Text::top_p, "Draw among the likeliest that together have this probability",
           {.default_text = "the model's, or 1"})
      .add("repetition-penalty", "R", &Text::repetition_penalty,
           "Above 1, makes the tokens so far less likely", {.default_text = "the model's, or 1"})
      .add("seed", "S", &Text::seed, "Another seed gives another text");
  // Commas do not part stops, as they do not part paths.
  const auto parse_stops = [](Text& text, const GivenSetting& given) {
    Paths whole;
    parse_setting(given, whole);
    text.stop = whole.entries;
  };
  return table.add({{{},
                     "stop",
                     "TEXT",
                     "End before this text; may be repeated",
                     "",
                     /*is_switch=*/false,
                     /*is_repeatable=*/true},
                    parse_stops,
                    [](const Text& text) { return Setting(text.stop); }});
}

SettingsTable<serve::ServerOptions> http_settings() {
  using Server = serve::ServerOptions;
  SettingsTable<Server> table;
  table.add("name", "NAME", &Server::name, "As in /v1/models/NAME")
      .add("port", "P", &Server::port, "0 takes a free one")
      .add("host", "ADDRESS", &Server::host, "Where to listen")
      .add("max-batch", "N", &Server::max_batch, "The most rows in one forward pass", {.least = 1})
      .add("max-queue", "N", &Server::max_queue, "The most requests that wait; more get 503", {.least = 1});
  const auto parse_size = [](Server& server, const GivenSetting& given) {
    ByteCount size;
    parse_setting(given, size);
    server.max_body = size.bytes;
  };
  const auto size = [](const Server& server) { return to_setting(ByteCount{server.max_body}); };
  return table.add(
      {{{.default_text = to_string(size({}))}, "max-body", "SIZE", "A larger request gets 413", ""},
       parse_size,
       size});
}

}  // namespace

SettingsTable<Hardware> hardware_settings(const char* timeout_help) {
  return SettingsTable<Hardware>()
      .group("Hardware")
      .add("devices", "N|NAMES", &Hardware::devices, "A count, or names such as cpu:0,cpu:1",
           {.default_text = "one per core"})
      .add("threads", "N", &Hardware::threads, "Threads per device",
           {.least = 1, .default_text = "an equal share of the cores"})
      .add("device-memory", "SIZE", &Hardware::device_memory, kDeviceMemoryHelp)
      .add("timeout", "SECONDS", &Hardware::timeout, timeout_help, {.least = 1})
      .add("min-workers", "N", &Hardware::min_workers, "End the job when fewer workers are left",
           {.least = 1, .default_text = "1"});
}

const SettingsTable<TrainOptions>& train_settings() {
  using Options = TrainOptions;
  static const auto kTable = [] {
    SettingsTable<Options> table;
    table.group("Options")
        .add("out", "DIR", &Options::out, "The run folder", kRequired)
        .add("resume", "", &Options::resume, "Continue the run in --out with its settings, or start it")
        .add("overwrite", "", &Options::overwrite, "Remove the run in --out, and start again")
        .add("config", "FILE", &Options::config, "Settings in TOML, such as a run's config.toml; flags win")
        .add("profile", "", &Options::profile, "Print the time by op, and write trace.json to --out");
    include_run_settings(table, /*only_of_a_step=*/false);
    return table.include(hardware_settings(kDeviceTimeout), &Options::hardware);
  }();
  return kTable;
}

const SettingsTable<EvaluateOptions>& evaluate_settings() {
  using Options = EvaluateOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .add("data", "PATH", &Options::data,
               "As for train. Of the training data, the part that validates is scored", kRequired)
          .add("whole", "", &Options::whole, "Score all of the data, not only the part that validates")
          .add("skip-bad-images", "", &Options::skip_bad_images, kSkipBadImagesHelp)
          .include(model_choice_settings(), &Options::models)
          .include(spelling_settings(), &Options::spelling)
          .include(hardware_settings(kDeviceTimeout), &Options::hardware, outside_jobs);
  return kTable;
}

const SettingsTable<PredictOptions>& predict_settings() {
  using Options = PredictOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .add("data", "PATH", &Options::data, "Tables, images, or IDX or NumPy files; may be repeated",
               kRequired)
          .add("skip-bad-images", "", &Options::skip_bad_images, kSkipBadImagesHelp)
          .add("id", "COLUMN", &Options::id, "Copy this column of a table into the predictions")
          .include(model_choice_settings(), &Options::models)
          .include(spelling_settings(), &Options::spelling)
          .include(hardware_settings(kDeviceTimeout), &Options::hardware, outside_jobs);
  return kTable;
}

const SettingsTable<GenerateOptions>& generate_settings() {
  using Options = GenerateOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .add("model", "DIR", &Options::model, "The run folder, or a model's from Hugging Face", kOperand)
          .add("chat", "", &Options::chat, "Answer the prompt as a user's message")
          .add("system", "TEXT", &Options::system, "The system message of that chat",
               {.default_text = "the model's"})
          .include(text_settings(), &Options::text)
          .include(hardware_settings(""), &Options::hardware,
                   [](SettingInfo& row) { return outside_jobs(row) && row.name != "timeout"; });
  return kTable;
}

const SettingsTable<ExportOptions>& export_settings() {
  static const auto kTable =
      SettingsTable<ExportOptions>()
          .add("model", "DIR", &ExportOptions::model, "The run folder", kOperand)
          .add("out", "DIR", &ExportOptions::out, "Where to write it", kRequired)
          .add("adapter", "", &ExportOptions::adapter, "Write only the adapters of LoRA, for PEFT");
  return kTable;
}

const SettingsTable<SweepOptions>& sweep_settings() {
  using Options = SweepOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .add("file", "FILE", &Options::file, "TOML: the settings of train, then [sweep] and [space]",
               kOperand)
          .add("out", "DIR", &Options::out, "The sweep's folder",
               {.default_text = "runs/ and the file's name"})
          .include(
              hardware_settings("How long another process that holds a trial may be silent (default: 60)"),
              &Options::hardware, outside_jobs);
  return kTable;
}

const SettingsTable<ReportOptions>& report_settings() {
  static const auto kTable =
      SettingsTable<ReportOptions>()
          .add("folders", "DIR", &ReportOptions::folders, "Runs, sweeps, or folders of those", kOperand)
          .add("out", "FILE", &ReportOptions::out, "Where to write it",
               {.default_text = "report.html in the only DIR, or else here"});
  return kTable;
}

const SettingsTable<PlanOptions>& plan_settings() {
  using Options = PlanOptions;
  static const auto kTable = [] {
    SettingsTable<Options> table;
    table
        .add("devices", "N", &Options::devices, "Over all hosts",
             {.least = 1, .default_text = "those of --mesh, or one per core"})
        .add("device-memory", "SIZE", &Options::device_memory, kDeviceMemoryHelp)
        .add("hosts", "H", &Options::hosts, "How many hosts share those devices", {.least = 1})
        .add("bandwidth", "RATE", &Options::bandwidth, "Of each host's network", {.default_text = "10Gbit"})
        .add("gflops", "N", &Options::gflops, "Of a device in matrix products",
             {.default_text = "measured here"})
        .add("memory-bandwidth", "RATE", &Options::memory_bandwidth, "Of a device, such as 25GB",
             {.default_text = "measured here"})
        .add("threads", "N", &Options::threads, "Of the device that is measured",
             {.least = 1, .default_text = "a share of the cores"})
        .add("outputs", "N", &Options::outputs, "Classes or tokens",
             {.least = 1, .default_text = "10, 65 for text, 50257 for gpt2"})
        .add("input", "H,W,C", &Options::input, "The shape of an example that is no text",
             {.least = 1, .default_text = "28,28,1"});
    include_run_settings(table, /*only_of_a_step=*/true);
    return table;
  }();
  return kTable;
}

const SettingsTable<ServeOptions>& serve_settings() {
  using Options = ServeOptions;
  static const auto kTable =
      SettingsTable<Options>()
          .include(http_settings(), &Options::server)
          .add("token", "SECRET", &Options::token, "Require this bearer token",
               {.default_text = "SHOAL_SERVE_TOKEN, or none"})
          .include(model_choice_settings(), &Options::models)
          .include(hardware_settings("How long a request may take, and a connection be idle (default: 60)"),
                   &Options::hardware, outside_jobs);
  return kTable;
}

const SettingsTable<BenchOptions>& bench_settings() {
  using Options = BenchOptions;
  static const auto kTable = [] {
    SettingsTable<Options> table;
    table.add("seconds", "S", &Options::seconds, "How long to measure")
        .add("profile", "", &Options::profile, "Print the time by op, and write WORKLOAD-trace.json");
    include_run_settings(table, /*only_of_a_step=*/true);
    auto workload = *table.find("model");
    workload.placeholder = "WORKLOAD";
    workload.help = "linreg, or a model on random data";
    return table.add(workload).include(hardware_settings(kDeviceTimeout), &Options::hardware, outside_jobs);
  }();
  return kTable;
}

}  // namespace tasks
}  // namespace shoal
