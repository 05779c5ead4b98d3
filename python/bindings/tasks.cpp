// The tasks, and the models that they save.

#include "shoal/tasks.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "shoal/detail/error_classes.h"
#include "shoal/model_family.h"
#include "shoal/save_model.h"

namespace shoal::python {
namespace {

/// What Python passes for a `tasks::Observer`.
struct TaskObserver {
  Log log;
  std::function<void(std::int64_t step, std::int64_t total, std::optional<double> loss)> on_progress;
  /// The text of `generate`, or the URL of `serve`.
  std::function<void(const std::string&)> on_text;
  /// The `shoal` program.
  std::string command;
  CancellationToken token{};
};

template <class Options>
Options options_from(const SettingsTable<Options>& table, const Settings& given,
                     const TaskObserver& observer) {
  Options options;
  for (const auto& [name, value] : given) table.find(name)->set(options, value, "--" + name);
  if constexpr (requires { options.models.command; }) options.models.command = observer.command;
  return options;
}

/// Defines `NAME_task(settings, observer)`, and `NAME_settings()`, which lists each name with its help and
/// whether it is required.
template <class Options, class Task>
void def_task(nb::module_& module, const std::string& name, const SettingsTable<Options>& (*table)(),
              Task task) {
  module.def((name + "_settings").c_str(), [table] {
    std::vector<std::tuple<std::string, std::string, bool>> rows;
    for (const auto& row : table().rows()) rows.emplace_back(row.name, row.description(), row.is_required);
    return rows;
  });
  module.def((name + "_task").c_str(), [table, task](const Settings& given, const TaskObserver& from) {
    const tasks::Observer observer{.log = from.log,
                                   .on_progress =
                                       [&](const tasks::Progress& progress) {
                                         from.on_progress(progress.step, progress.total, progress.loss);
                                       },
                                   .on_text = from.on_text,
                                   .on_serving = from.on_text,
                                   .cancellation = [&] { return from.token; }};
    const Options options = options_from(table(), given, from);
    return interruptible(from.token, [&] { return task(options, observer); });
  });
}

void bind_leaderboards(nb::module_& module) {
  using sweep::Standing;
  nb::class_<Standing>(module, "Standing")
      .def_ro("trial", &Standing::trial)
      .def_prop_ro("state", [](const Standing& self) { return sweep::to_string(self.state); })
      .def_ro("steps", &Standing::steps)
      .def_ro("scores", &Standing::scores)
      .def_ro("error", &Standing::error)
      .def_ro("runs", &Standing::runs);
}

/// A trial's steps, loss and metrics, or else the class and the message of its error.
using TrialOutcome = std::variant<std::tuple<std::int64_t, double, std::map<std::string, double>>,
                                  std::pair<std::string, std::string>>;

void bind_function_sweeps(nb::module_& module) {
  using sweep::Search;
  using sweep::Task;
  nb::class_<sweep::Range>(module, "Range").def(nb::init<double, double, bool, bool, std::int64_t>());
  nb::class_<Search>(module, "Search")
      .def(nb::init<>())
      .def_static("read", &Search::read)
      .def("choices", &Search::choices)
      .def_rw("space", &Search::space)
      .def_rw("trials", &Search::trials)
      .def_rw("seed", &Search::seed)
      .def_rw("folds", &Search::folds)
      .def_rw("metric", &Search::metric)
      .def_rw("rungs", &Search::rungs)
      .def_rw("factor", &Search::factor);
  nb::class_<Task>(module, "TrialTask", "What one call of a sweep's function is to do.")
      .def_ro("number", &Task::trial)
      .def_ro("settings", &Task::settings)
      .def_ro("folder", &Task::folder,
              "A run folder of its own. Earlier rungs had the same, so train with resume=True.")
      .def_ro("share", &Task::share, "How far to get in this rung, as a share of the whole training.")
      .def_prop_ro(
          "fold",
          [](const Task& self) {
            return self.fold ? std::optional(std::pair{self.fold->index, self.fold->count}) : std::nullopt;
          },
          "With cross-validation: which part validates, from 0, and of how many.");
  module.def("sweep_function",
             [](const Search& search, const std::filesystem::path& out, const std::string& fingerprint,
                const std::function<TrialOutcome(Task)>& call, const TaskObserver& observer) {
               const auto train = [&](const Task& task) {
                 const TrialOutcome outcome = call(task);
                 if (const auto* error = std::get_if<1>(&outcome))
                   detail::throw_error(error->first, error->second);
                 const auto& [steps, loss, metrics] = std::get<0>(outcome);
                 return sweep::Score{steps, {loss, metrics}};
               };
               return interruptible(observer.token, [&] {
                 // The function has all devices, so one trial runs at a time.
                 sweep::SweepOptions options{
                     .out = out, .devices = {devices().front()}, .inputs = {{"function", fingerprint}}};
                 options.wait.cancellation = observer.token;
                 return sweep::run(search, train, options).standings;
               });
             });
}

void bind_saved_models(nb::module_& module) {
  module.def(
      "save_model",
      [](const std::filesystem::path& folder, const Arrays& weights, const std::vector<std::string>& paths,
         const Arrays& example, const std::vector<std::string>& names,
         const std::function<Array(Arrays, Arrays)>& forward, const std::vector<std::string>& labels) {
        detail::save_model(folder, {weights, paths, example, names, forward, labels});
      },
      kUnlocked);
  using data::Preparation;
  using data::Vocabulary;
  using tasks::SavedModel;
  nb::class_<Vocabulary>(module, "Tokenizer", "Turns text into a model's tokens, and back.")
      .def(
          "encode", [](const Vocabulary& self, const std::string& text) { return self.encode(text); },
          nb::arg("text"))
      .def(
          "decode",
          [](const Vocabulary& self, const std::vector<std::int32_t>& tokens) { return self.decode(tokens); },
          nb::arg("tokens"))
      .def(
          "encode_chat",
          [](const Vocabulary& self, const std::vector<std::map<std::string, std::string>>& given,
             bool asks) {
            std::vector<data::Message> messages;
            for (std::map<std::string, std::string> message : given) {
              if (!message.contains("content"))
                throw InvalidArgument("a message has no \"content\". Give each a text.");
              messages.push_back({message["role"], message["content"]});
            }
            return self.encode_chat(messages, asks).tokens;
          },
          nb::arg("messages"), nb::arg("add_generation_prompt") = false)
      .def_prop_ro("end_of_text", &Vocabulary::end_of_text)
      .def("__len__", &Vocabulary::size);
  nb::class_<Preparation>(module, "Preparation")
      .def("columns", &Preparation::columns)
      .def(
          "features",
          [](const Preparation& self, const std::vector<std::map<std::string, std::string>>& rows) {
            std::vector<std::string> warnings;
            const Array features = self.features(rows, &warnings);
            return std::pair{features, warnings};
          },
          kUnlocked)
      .def("to_value", &Preparation::to_value);
  nb::class_<SavedModel>(module, "SavedModel")
      .def_static(
          "load", [](const std::filesystem::path& path) { return SavedModel::load(path); }, kUnlocked)
      .def_ro("vocabulary", &SavedModel::vocabulary)
      .def("preparation", &SavedModel::preparation)
      .def("labels", &SavedModel::labels)
      .def("kind", [](const SavedModel& self) { return self.spec.kind; })
      .def("paths", [](const SavedModel& self) { return tree_paths(self.network); })
      .def("leaves", [](const SavedModel& self) { return tree_leaves(self.network); })
      .def(
          "forward",
          [](const SavedModel& self, Arrays leaves, const Array& inputs, nn::Pass& pass) {
            models::Network network = tree_unflatten(self.network, std::move(leaves));
            const Array outputs = network(inputs, pass);
            return std::pair{tree_leaves(network), outputs};
          },
          kUnlocked);
}

}  // namespace

void bind_tasks(nb::module_& module) {
  using tasks::Observer;
  nb::class_<TaskObserver>(module, "TaskObserver")
      .def(nb::init<Log, decltype(TaskObserver::on_progress), decltype(TaskObserver::on_text), std::string>())
      .def("cancel", [](const TaskObserver& self) { self.token.cancel(); });
  bind_leaderboards(module);
  bind_function_sweeps(module);
  bind_saved_models(module);
  def_task(module, "train", tasks::train_settings, tasks::train);
  def_task(module, "evaluate", tasks::evaluate_settings, [](const auto& options, const Observer& observer) {
    tasks::Scores scores = tasks::evaluate(options, observer);
    return std::pair{std::move(scores.figures), std::move(scores.members)};
  });
  def_task(module, "predict", tasks::predict_settings, [](const auto& options, const Observer& observer) {
    tasks::Predictions predictions = tasks::predict(options, observer);
    return std::pair{std::move(predictions.columns), std::move(predictions.rows)};
  });
  def_task(module, "generate", tasks::generate_settings, tasks::generate);
  def_task(module, "export", tasks::export_settings, tasks::export_model);
  def_task(module, "sweep", tasks::sweep_settings, [](const auto& options, const Observer& observer) {
    return tasks::sweep(options, observer).standings;
  });
  def_task(module, "report", tasks::report_settings, tasks::report);
  def_task(module, "plan", tasks::plan_settings, [](const auto& options, const Observer& observer) {
    return tasks::plan(options, observer).layouts;
  });
  def_task(module, "serve", tasks::serve_settings, tasks::serve);
}

}  // namespace shoal::python
