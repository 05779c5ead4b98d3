// The Trainer with its sources and files, and jobs of several processes.

#include <cstdint>
#include <tuple>
#include <utility>

#include <malloc.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "shoal/distributed.h"
#include "shoal/trainer.h"
#include "stage_function.h"
#include "trees.h"

namespace shoal::python {
namespace {

using Source = data::Source<Arrays>;
using Path = std::filesystem::path;
/// From the leaves of the model and the batch to the model's leaves afterwards, then the fields of an
/// nn::Loss.
using FlatLoss = std::function<std::tuple<Arrays, Array, MaybeArray, NamedArrays>(Arrays, Arrays, nn::Pass)>;
using OpenTrainer = Closable<detail::FlatTrainer>;
using OpenStream = Closable<std::shared_ptr<detail::BatchStream>>;

/// The `read` or the `draw` of a source whose examples come from Python.
struct PythonRead {
  Arrays operator()(data::Indices indices) const {
    return function.call<Arrays>(std::vector(indices.begin(), indices.end()));
  }

  Arrays operator()(data::Indices indices, data::Seeds seeds) const {
    return function.call<Arrays>(std::vector(indices.begin(), indices.end()),
                                 std::vector(seeds.begin(), seeds.end()));
  }

  StageFunction function;
};

/// Ctrl-C, which cancels `token`, cannot end a Python function on another thread, so it leaves that behind.
Source interruptible_source(const Source& source, const CancellationToken& token) {
  return source.read.target<PythonRead>() != nullptr ? detail::abandonable(source, token) : source;
}

detail::Objective objective_of(const FlatLoss& loss, const Source& source, const WaitLimit& wait) {
  return {[loss](Arrays& model, const Arrays& batch, const nn::Pass& pass) {
            nn::Loss result;
            MaybeArray count;
            std::tie(model, result.sum, count, result.metrics) = loss(model, batch, pass);
            result.count = count.value_or(Array());
            return result;
          },
          interruptible_source(source, wait.cancellation)};
}

/// With the keys of metrics.jsonl.
std::vector<std::map<std::string, std::variant<std::int64_t, double>>> history_of(
    const TrainingSummary& summary) {
  std::vector<std::map<std::string, std::variant<std::int64_t, double>>> lines;
  for (const StepReport& report : summary.history) {
    auto& line = lines.emplace_back();
    line = {
        {"step", report.step}, {"loss", report.loss}, {"epoch", report.epoch}, {"examples", report.examples}};
    for (const auto& [name, value] : report.metrics) line["train_" + name] = value;
    if (!report.validation) continue;
    line["val_loss"] = report.validation->loss;
    for (const auto& [name, value] : report.validation->metrics) line["val_" + name] = value;
  }
  return lines;
}

void bind_sources(nb::module_& module) {
  nb::class_<Source>(module, "Source")
      .def_ro("size", &Source::size)
      .def(
          "read",
          [](const Source& self, const std::vector<std::int64_t>& indices) { return self.read(indices); },
          kUnlocked);
  module.def("array_source", detail::array_source, kUnlocked);
  module.def("function_source", [](std::int64_t size, nb::object read, std::optional<nb::object> draw,
                                   const std::string& fingerprint) {
    Source source{size, PythonRead{StageFunction(std::move(read))}, fingerprint};
    if (draw) source.draw = PythonRead{StageFunction(std::move(*draw))};
    return source;
  });
  module.def("collect_rows", [](const data::Dataset& dataset) {
    return waiting({}, [&](const WaitLimit& limit) { return detail::collect_rows(dataset, limit); });
  });
  nb::class_<OpenStream>(module, "BatchStream").def("first", [](const OpenStream& self) {
    return self.use([](const auto& own) { return std::pair{own->first_rows(), own->first()}; });
  });
  module.def("batch_stream", [](const data::Dataset& dataset) {
    return OpenStream(waiting(
        {}, [&](const WaitLimit& limit) { return std::make_shared<detail::BatchStream>(dataset, limit); }));
  });
  module.def(
      "save_weights",
      [](const Path& file, const NamedArrays& arrays, const Metadata& metadata) {
        save_weights(file, {arrays, metadata});
      },
      kUnlocked);
  module.def(
      "load_weights",
      [](const Path& path, bool is_run) {
        const Weights weights = is_run ? load_run(path) : load_weights(path);
        return std::pair{weights.arrays, weights.metadata};
      },
      kUnlocked);
}

void bind_options(nb::module_& module) {
  constexpr auto kSame = nb::rv_policy::reference;
  nb::class_<TensorSplits>(module, "TensorSplits", "Which layers are cut along the tensor axis of a mesh.")
      .def(nb::init<>())
      .def("columns", &TensorSplits::columns, nb::arg("layer"), kSame, "A Dense or Conv, by its outputs.")
      .def("rows", &TensorSplits::rows, nb::arg("layer"), kSame, "A Dense, by its inputs.")
      .def("heads", &TensorSplits::heads, nb::arg("layer"), nb::arg("count"), kSame, "A MultiHeadAttention.")
      .def("vocabulary", &TensorSplits::vocabulary, nb::arg("layer"), kSame, "An Embedding, by its entries.");
  nb::class_<Mesh>(module, "Mesh").def(nb::init<int, int, int, std::string, std::string, TensorSplits>());
  nb::class_<LocalOptions>(module, "LocalOptions").def(nb::init<std::int64_t, double, double>());
  nb::class_<ParameterServerOptions>(module, "ParameterServerOptions")
      .def(nb::init<std::int64_t, int, int, std::int64_t>());
  using Options = TrainerOptions;
  nb::class_<Options>(module, "TrainerOptions")
      .def(nb::init<>())
      .def("set",
           [](Options& self, const std::string& name, const Setting& value, const std::string& keyword) {
             const auto& row = *trainer_settings().find(name);
             // A default may stand for "not set", and be out of range.
             if (to_string(value) != to_string(row.get({}))) row.set(self, value, keyword);
           })
      .def_rw("devices", &Options::devices)
      .def_rw("mesh", &Options::mesh)
      .def_rw("metadata", &Options::metadata)
      .def_rw("log", &Options::log)
      .def_rw("local", &Options::local)
      .def_rw("servers", &Options::servers);
  module.def("trainer_settings", [] {
    std::vector<std::pair<std::string, std::string>> rows;
    for (const auto& row : trainer_settings().rows()) rows.emplace_back(row.name, row.description());
    return rows;
  });
}

void bind_reports(nb::module_& module) {
  nb::class_<Evaluation>(module, "Evaluation", "The loss and the metrics of all examples.")
      .def_ro("loss", &Evaluation::loss)
      .def_ro("metrics", &Evaluation::metrics)
      .def_ro("count", &Evaluation::count)
      .def("__repr__", [](const Evaluation& self) {
        return nb::str("Evaluation(loss={:.6g}, metrics={}, count={:g})")
            .format(self.loss, self.metrics, self.count);
      });
  nb::class_<StepReport>(module, "StepReport", "A step that is done. Its loss is from before the update.")
      .def_ro("step", &StepReport::step)
      .def_ro("examples", &StepReport::examples)
      .def_ro("epoch", &StepReport::epoch)
      .def_ro("loss", &StepReport::loss)
      .def_ro("metrics", &StepReport::metrics)
      .def_ro("validation", &StepReport::validation)
      .def("__repr__", [](const StepReport& self) {
        return nb::str("StepReport(step={}, epoch={}, loss={:.6g})").format(self.step, self.epoch, self.loss);
      });
  using Summary = TrainingSummary;
  nb::class_<Summary>(module, "TrainingSummary", "What `fit` did. The validation is of the final weights.")
      .def_ro("steps", &Summary::steps)
      .def_ro("examples", &Summary::examples)
      .def_ro("validation", &Summary::validation)
      .def_ro("best_step", &Summary::best_step)
      .def_prop_ro("history", history_of,
                   "A dict for each step that was logged, with the keys of metrics.jsonl.")
      .def_ro("workers", &Summary::workers)
      .def_ro("recoveries", &Summary::recoveries)
      .def_ro("bytes_sent", &Summary::bytes_sent)
      .def("__repr__", [](const Summary& self) {
        return nb::str("TrainingSummary(steps={}, examples={}, validation={})")
            .format(self.steps, self.examples, self.validation);
      });
}

void bind_trainer(nb::module_& module) {
  using detail::FlatTrainer;
  nb::class_<OpenTrainer>(module, "Trainer")
      .def("close", &OpenTrainer::close)
      .def("step",
           [](const OpenTrainer& self) { return self.use([](FlatTrainer& own) { return own.step(); }); })
      .def("fit",
           [](const OpenTrainer& self, const FlatLoss& loss, const std::optional<Source>& validation) {
             return self.use([&](FlatTrainer& own) {
               if (!validation) return own.fit(nullptr);
               const detail::Objective objective =
                   objective_of(loss, *validation, own.evaluation_options().wait);
               return own.fit(&objective);
             });
           })
      .def("on_step",
           [](const OpenTrainer& self, const std::function<void(StepReport)>& callback) {
             self.use([&](FlatTrainer& own) { own.on_step(callback); });
           })
      .def("stop", [](const OpenTrainer& self) { self.use([](FlatTrainer& own) { own.stop(); }); })
      .def("save_checkpoint",
           [](const OpenTrainer& self) { self.use([](FlatTrainer& own) { own.save_checkpoint(); }); })
      .def("leaves",
           [](const OpenTrainer& self) { return self.use([](FlatTrainer& own) { return own.leaves(); }); })
      .def("evaluate",
           [](const OpenTrainer& self, const FlatLoss& loss, const Source& source) {
             return self.use([&](FlatTrainer& own) {
               return own.evaluate(objective_of(loss, source, own.evaluation_options().wait));
             });
           })
      .def("progress", [](const OpenTrainer& self) {
        return self.use(
            [](FlatTrainer& own) { return std::tuple{own.steps_done(), own.total_steps(), own.shards()}; });
      });
  module.def("trainer", [](const Arrays& leaves, const std::vector<std::string>& paths,
                           const Metadata& statics, const FlatLoss& loss, const Source& source,
                           std::optional<const OpenStream*> stream, const optim::Optimizer& optimizer,
                           TrainerOptions options, Timeout timeout) {
    const detail::FlatModel model{leaves, paths, {statics.begin(), statics.end()}};
    options.wait = limit_of(timeout);
    const CancellationToken token = options.wait.cancellation;
    detail::Objective objective = objective_of(loss, source, options.wait);
    if (stream) objective.stream = (*stream)->use([](const auto& own) { return own; });
#ifdef __GLIBC__
    // Importing a model and checking its loss leave freed memory behind, on top of which the steps would
    // peak.
    malloc_trim(0);
#endif
    return OpenTrainer(
        interruptible(token, [&] { return FlatTrainer(model, std::move(objective), optimizer, options); }),
        token);
  });
  module.def(
      "evaluate", [](const Arrays& model, const FlatLoss& loss, const Source& source, std::int64_t batch) {
        return waiting({}, [&](const WaitLimit& wait) {
          return detail::evaluate(model, objective_of(loss, source, wait), {.batch = batch, .wait = wait});
        });
      });
  module.def("predict", [](const Arrays& model, const NumberedFunction& function, const Source& source,
                           std::int64_t batch) {
    return waiting({}, [&](const WaitLimit& wait) {
      return numbered(detail::predict(model, as_tree(function),
                                      interruptible_source(source, wait.cancellation),
                                      {.batch = batch, .wait = wait}));
    });
  });
}

void bind_job(nb::module_& module) {
  module.def("initialize",
             [](const std::string& coordinator, std::optional<int> rank, std::optional<int> workers,
                Timeout heartbeat, std::optional<int> min_workers, Timeout timeout) {
               distributed::JobOptions options{
                   .coordinator = coordinator, .rank = rank, .workers = workers, .min_workers = min_workers};
               if (heartbeat) options.timeout = limit_of(heartbeat).timeout;
               if (timeout) options.wait = limit_of(timeout);
               interruptible(options.wait.cancellation, [&] { distributed::initialize(options); });
             });
  module.def("is_initialized", distributed::is_initialized);
  module.def("process_index", process_index, kUnlocked);
  module.def("process_count", process_count, kUnlocked);
  module.def("barrier", [](Timeout timeout) { waiting(timeout, distributed::barrier); });
  for (const auto& [name, exchange] : {std::pair{"sum_over_processes", &detail::sum_over_processes},
                                       {"gather_from_processes", &detail::gather_from_processes},
                                       {"broadcast_to_processes", &detail::broadcast_to_processes}}) {
    module.def(name, [call = exchange](const Arrays& leaves, Timeout timeout) {
      return waiting(timeout, [&](const WaitLimit& wait) { return call(leaves, wait); });
    });
  }
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_sources(module);
  bind_options(module);
  bind_reports(module);
  bind_trainer(module);
  bind_job(module);
}

}  // namespace shoal::python
