// The commands that run a task and print its results.

#include "commands.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "output.h"

namespace shoal::cli {
namespace {

using sweep::Standing;

constexpr std::size_t kLiveRows = 10;
constexpr int kDigitsShown = 4;

/// Lets the signals that ask a process to stop cancel a task, from the point where that can stop in good
/// order.
class GracefulStop {
 public:
  explicit GracefulStop(tasks::Observer& observer) {
    // Ctrl-C also ends a `tee` that reads the log, and the task must still save its work.
    std::signal(SIGPIPE, SIG_IGN);
    observer.cancellation = [this] { return signals_.emplace().token(); };
  }

  [[nodiscard]] int signal() const { return signals_ ? signals_->received() : 0; }

 private:
  std::optional<StopSignals> signals_;
};

/// The members of an ensemble run this very program, whatever else is on the PATH.
void use_own_program(tasks::ModelChoice& models) {
  models.command = std::filesystem::read_symlink("/proc/self/exe");
}

/// The errors are too long for a column.
std::string table_of(const sweep::Leaderboard& leaderboard, std::size_t most_rows) {
  TextTable rows = leaderboard.cells(kDigitsShown);
  rows.resize(std::min(rows.size(), most_rows + 1));
  for (auto& row : rows) row.pop_back();
  return format_table(rows);
}

std::string tally_of(const sweep::Leaderboard& leaderboard) {
  std::map<Standing::State, int> counts;
  for (const Standing& standing : leaderboard.standings) ++counts[standing.state];
  std::vector<std::string> parts;
  for (const auto& [state, count] : counts) parts.push_back(fmt::format("{} {}", count, to_string(state)));
  return fmt::format("{}: {}.", count_of(std::ssize(leaderboard.standings), "trial"), fmt::join(parts, ", "));
}

void print_side_by_side(const tasks::Scores& scores, bool json) {
  if (json) {
    std::vector<std::string> members;
    for (const auto& [name, figures] : scores.members)
      members.push_back(fmt::format("{{{}, {}}}", json_members({{"name", name}}), json_members(figures)));
    return print_result(
        fmt::format("{{{}, \"members\": [{}]}}\n", json_members(scores.figures), fmt::join(members, ", ")));
  }
  auto all = scores.members;
  all.emplace_back("ensemble", scores.figures);
  TextTable rows{{"model"}};
  for (const auto& [name, value] : scores.figures) rows.front().push_back(name);
  for (const auto& [model, figures] : all) {
    rows.push_back({model});
    for (const auto& [name, value] : figures) rows.back().push_back(figure_text(value));
  }
  print_result(format_table(rows));
}

/// A regression's value is the last column, and keeps all its digits: a time in seconds needs ten.
std::string csv_line(const std::vector<Setting>& cells, bool is_regression) {
  std::vector<std::string> texts;
  for (const Setting& cell : cells) {
    const auto* number = std::get_if<double>(&cell);
    texts.push_back(number == nullptr ? data::csv_cell(to_string(cell))
                    : is_regression   ? fmt::format("{}", *number)
                                      : fmt::format("{:.6f}", *number));
  }
  // Most readers of CSV pass over an empty line, so a skipped value has quotes.
  if (is_regression && texts.back().empty()) texts.back() = "\"\"";
  return fmt::format("{}\n", fmt::join(texts, ","));
}

}  // namespace

int train(const tasks::TrainOptions& options) {
  ProgressBar bar;
  tasks::Observer observer{.log = [&](const std::string& line) { bar.log(line); },
                           .on_progress = [&](const tasks::Progress& progress) { bar.update(progress); }};
  GracefulStop stop(observer);
  try {
    print_figures(tasks::train(options, observer), /*json=*/false);
    return 0;
  } catch (const Cancelled& cause) {
    bar.log(fmt::format("{} To go on, run the same command with --resume.", cause.what()));
    return stop.signal();
  }
}

int run_sweep(const tasks::SweepOptions& options) {
  LiveText display;
  tasks::Observer observer{.log = [&](const std::string& line) { display.log(line); },
                           .on_leaderboard =
                               [&](const sweep::Leaderboard& so_far) {
                                 display.show(table_of(so_far, kLiveRows) + tally_of(so_far));
                               }};
  GracefulStop stop(observer);
  try {
    const sweep::Leaderboard leaderboard = tasks::sweep(options, observer);
    display.show("");
    print_result(table_of(leaderboard, leaderboard.standings.size()));
    const std::string csv = (tasks::folder_of(options) / "leaderboard.csv").string();
    display.log(fmt::format("{} Saved {}. The best is {}.", tally_of(leaderboard), csv,
                            leaderboard.standings.front().runs.front().string()));
    return 0;
  } catch (const Cancelled& cause) {
    display.log(fmt::format("{} To go on, run the same command again.", cause.what()));
    return stop.signal();
  }
}

void eval(tasks::EvaluateOptions options, bool json) {
  use_own_program(options.models);
  const tasks::Scores scores = tasks::evaluate(options, {.log = print_log});
  scores.members.empty() ? print_figures(scores.figures, json) : print_side_by_side(scores, json);
}

void predict(tasks::PredictOptions options) {
  use_own_program(options.models);
  bool has_header = false;
  const auto print = [&](const tasks::Predictions& part) {
    std::string csv =
        std::exchange(has_header, true) ? "" : csv_line({part.columns.begin(), part.columns.end()}, false);
    for (const std::vector<Setting>& row : part.rows) csv += csv_line(row, !part.has_probabilities);
    print_result(csv);
  };
  tasks::predict(options, {.log = print_log, .on_predictions = print});
}

void generate(const tasks::GenerateOptions& options) {
  // The prompt is printed only once it is known to be good.
  std::string unprinted = options.chat ? "" : options.text.prompt;
  const auto print = [&](const std::string& part) { print_result(std::exchange(unprinted, "") + part); };
  tasks::generate(options, {.log = print_log, .on_text = print});
  print_result("\n");
}

void serve_model(tasks::ServeOptions options) {
  use_own_program(options.models);
  tasks::Observer observer{.log = print_log,
                           .on_serving = [](const std::string& url) { print_result(url + '\n'); }};
  GracefulStop stop(observer);
  tasks::serve(options, observer);
}

void write_report(const tasks::ReportOptions& options) {
  print_result(tasks::report(options, {.log = print_log}).string() + '\n');
}

void export_model(const tasks::ExportOptions& options) { tasks::export_model(options, {.log = print_log}); }

void bench(const tasks::BenchOptions& options, bool json) {
  if (const tasks::Figures figures = tasks::bench(options, {.log = print_log}); !figures.empty())
    print_figures(figures, json);
}

}  // namespace shoal::cli
