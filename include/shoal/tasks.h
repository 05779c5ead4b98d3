#pragma once

// What users do with the registered models: each command of `shoal` is one of these functions, and so is each
// function of Python's `shoal.tasks`. A task prints nothing. It returns its result, and reports on the way to
// an Observer. The table beside each struct of options gives its flags and keywords.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/ensemble.h"
#include "shoal/generation.h"
#include "shoal/plan.h"
#include "shoal/saved_model.h"
#include "shoal/serve.h"
#include "shoal/settings.h"
#include "shoal/sweep.h"

namespace shoal::serve {
const EnumNames& names_of(Combine);
}

namespace shoal::tasks {

/// Results by name, in the order in which the command prints them.
using Figures = std::vector<std::pair<std::string, Setting>>;

struct Progress {
  /// Steps done, and where the run ends.
  std::int64_t step = 0, total = 0;
  /// Of that step. Not set in the first report, which comes before any.
  std::optional<double> loss{};
};

/// A row for each example. A cell is a text or a number, and an empty text where a bad row or image was
/// skipped.
struct Predictions {
  std::vector<std::string> columns;
  std::vector<std::vector<Setting>> rows;
  /// Whether the numbers are those of a classifier.
  bool has_probabilities = false;
};

/// Each function may be left as it is. A sweep and a server call `log` on any thread.
struct Observer {
  /// Notes and warnings, a line at a time.
  Log log = [](const std::string& /*line*/) {};
  std::function<void(const Progress&)> on_progress = [](const Progress& /*progress*/) {};
  std::function<void(const sweep::Leaderboard&)> on_leaderboard = [](const sweep::Leaderboard& /*so_far*/) {};
  /// The characters that `generate` has added since the last call.
  std::function<void(const std::string&)> on_text = [](const std::string& /*part*/) {};
  /// The URL, once `serve` answers there.
  std::function<void(const std::string&)> on_serving = [](const std::string& /*url*/) {};
  /// If set, `predict` passes its rows here in batches and keeps none.
  std::function<void(const Predictions&)> on_predictions{};
  /// Gives the token that stops the task. It is called once, when the inputs have been read: until then there
  /// is nothing to save, and a signal may as well end the process.
  std::function<CancellationToken()> cancellation = [] { return CancellationToken(); };
};

/// Where a task computes. With a given number of shards, none of it changes a result.
struct Hardware {
  /// One count, or names. All devices when empty.
  std::vector<std::string> devices{};
  /// For each CPU device. 0 takes an equal share of the cores.
  int threads = 0;
  /// The most that each device may hold. 0 sets no limit.
  ByteCount device_memory{};
  /// In seconds. 0 takes the task's default.
  double timeout = 0;
  /// A job ends when fewer workers are left. 0 takes the launcher's.
  int min_workers = 0;
};
/// Its flags, for a task whose time-out is what `timeout_help` says.
SettingsTable<Hardware> hardware_settings(const char* timeout_help);

/// The devices that a Hardware names, with its limits for as long as this lives. A count or threads set the
/// CPU devices up if nothing has used one yet, and otherwise have to fit those that there are.
class DeviceLease {
 public:
  /// Unless `hardware` names devices, the job gets `wanted` CPU devices, or one for each core.
  explicit DeviceLease(const Hardware& hardware, int wanted = 0);
  DeviceLease(const DeviceLease&) = delete;
  DeviceLease& operator=(const DeviceLease&) = delete;
  ~DeviceLease();

  [[nodiscard]] const std::vector<Device>& devices() const { return devices_; }
  [[nodiscard]] WaitLimit wait(CancellationToken token = {}) const { return {timeout_, std::move(token)}; }

 private:
  std::vector<Device> devices_;
  // These two are set only where the lease has changed them.
  std::optional<std::vector<Device>> earlier_defaults_;
  std::vector<std::int64_t> earlier_limits_;
  Seconds timeout_ = WaitLimit().timeout;
};

struct TrainOptions {
  /// The run's own settings by the names in config.toml: "model", "data", "epochs" and so on. What is left
  /// out comes from `config`, then from the run that is resumed, and then from the model's preset and the
  /// data.
  Settings settings{};
  std::filesystem::path out{};
  bool resume = false, overwrite = false;
  /// A TOML file of settings.
  std::filesystem::path config{};
  /// Logs the time by op, and writes trace.json to `out`.
  bool profile = false;
  Hardware hardware{};
};
const SettingsTable<TrainOptions>& train_settings();
/// Gives the steps and the scores on held-out data. In a job, only process 0 gives any, or reports progress.
/// When it is cancelled, it saves a checkpoint and throws Cancelled.
Figures train(const TrainOptions& options, const Observer& observer = {});

/// One trained model, or several as an ensemble.
struct ModelChoice {
  /// Runs, sweeps, folders of numbered versions, or folders of Hugging Face's.
  std::vector<std::string> folders{};
  /// How many trials of each sweep. 0 takes one.
  std::int64_t best = 0;
  NamedEnum<serve::Combine> combine = serve::Combine::mean;
  /// These two are as in `serve::EnsembleOptions`.
  bool between_graph = false;
  std::optional<double> member_timeout{};
  /// A file of JSON, or that text. Its job "worker" computes.
  std::string cluster{};
  /// The `shoal` program, which runs the members of `between_graph`.
  std::string command = "shoal";
};
flow::ClusterSpec cluster_of(const std::string& file_or_json);

/// How a table's file is written. What is empty or 0 is found from the file, or is as in training. The
/// encoding is also that of a text.
struct TableSpelling {
  std::string separator{}, decimal{}, date_order{}, encoding{};
  std::vector<std::string> missing{}, not_missing{};
  std::int64_t header_line = 0;
  bool skip_bad_rows = false, no_header = false;
};

struct EvaluateOptions {
  ModelChoice models{};
  Paths data{};
  /// Scores all of the data, and not only the part that validates.
  bool whole = false;
  TableSpelling spelling{};
  bool skip_bad_images = false;
  Hardware hardware{};
};
struct Scores {
  Figures figures;
  /// For an ensemble: each member's name and own figures.
  std::vector<std::pair<std::string, Figures>> members{};
};
const SettingsTable<EvaluateOptions>& evaluate_settings();
Scores evaluate(const EvaluateOptions& options, const Observer& observer = {});

struct PredictOptions {
  ModelChoice models{};
  Paths data{};
  /// A column of a table, to copy into the predictions.
  std::string id{};
  TableSpelling spelling{};
  bool skip_bad_images = false;
  Hardware hardware{};
};
const SettingsTable<PredictOptions>& predict_settings();
Predictions predict(const PredictOptions& options, const Observer& observer = {});

struct GenerateOptions {
  std::string model{};
  models::TextRequest text{};
  Hardware hardware{};
  /// Makes the prompt a user's message, after `system` if that is given.
  bool chat = false;
  std::string system{};
};
const SettingsTable<GenerateOptions>& generate_settings();
/// Gives the text that follows the prompt, or the answer to it.
std::string generate(const GenerateOptions& options, const Observer& observer = {});

struct ExportOptions {
  std::string model{};
  std::filesystem::path out{};
  /// Writes only the adapters of a run with LoRA, for PEFT.
  bool adapter = false;
};
const SettingsTable<ExportOptions>& export_settings();
/// Writes a folder that `transformers` loads, and gives its path.
std::filesystem::path export_model(const ExportOptions& options, const Observer& observer = {});

struct SweepOptions {
  /// TOML: the settings of `train`, then [sweep] and [space].
  std::filesystem::path file{};
  /// "runs/" and the file's name when empty.
  std::filesystem::path out{};
  Hardware hardware{};
};
const SettingsTable<SweepOptions>& sweep_settings();
/// The folder that the sweep writes.
std::filesystem::path folder_of(const SweepOptions& options);
/// Throws Cancelled when it is stopped, and goes on from there when it is called again. Throws if every trial
/// fails.
sweep::Leaderboard sweep(const SweepOptions& options, const Observer& observer = {});

struct ReportOptions {
  /// Runs, sweeps, or folders of those.
  std::vector<std::string> folders{};
  /// A file or a folder. When empty, it is report.html in the only one of `folders`, or else here.
  std::string out{};
};
const SettingsTable<ReportOptions>& report_settings();
/// Gives the path of the page.
std::filesystem::path report(const ReportOptions& options, const Observer& observer = {});

struct PlanOptions {
  /// As for `train`: the model, and the settings that change a step.
  Settings settings{};
  /// Over all hosts. 0 takes those of the mesh, or one for each core.
  int devices = 0;
  int hosts = 1;
  ByteCount device_memory{};
  /// Of each host's network.
  ByteRate bandwidth{1'250'000'000};
  /// A device's rates. What is 0 is measured here, on a device of `threads`.
  double gflops = 0;
  ByteRate memory_bandwidth{};
  int threads = 0;
  /// What the data would decide. 0 and empty assume Fashion-MNIST, or English characters.
  std::int64_t outputs = 0;
  Shape input{};
};
struct PlanResult {
  Plan plan;
  /// The entries of `plan.layouts`, by name.
  std::vector<Figures> layouts;
  /// What was planned for.
  int devices = 0;
  std::int64_t parameters = 0, outputs = 0, batch = 0;
  /// The batch that would keep all devices efficient.
  std::int64_t efficient_batch = 0;
};
const SettingsTable<PlanOptions>& plan_settings();
PlanResult plan(const PlanOptions& options, const Observer& observer = {});

struct ServeOptions {
  ModelChoice models{};
  /// Its token and its time-out come from the fields below.
  serve::ServerOptions server{};
  /// SHOAL_SERVE_TOKEN, or none, when not set.
  std::optional<std::string> token{};
  Hardware hardware{};
};
const SettingsTable<ServeOptions>& serve_settings();
/// Keeps a server on the newest weights of its folders. It returns when it is cancelled, once the requests
/// under way are answered.
void serve(const ServeOptions& options, const Observer& observer);

struct BenchOptions {
  /// As for `plan`. The model may also be "linreg", which times a call of pmap.
  Settings settings{};
  double seconds = 2;
  /// Logs the time by op, and writes MODEL-trace.json.
  bool profile = false;
  Hardware hardware{};
};
const SettingsTable<BenchOptions>& bench_settings();
/// Times a training step on random data. In a job, only process 0 gives figures.
Figures bench(const BenchOptions& options, const Observer& observer = {});

}  // namespace shoal::tasks
