// NumPy's files for the tasks, as the inputs of a model that `save_model` wrote.

#include <algorithm>

#include "base/text.h"
#include "io/limits.h"
#include "shoal/core.h"
#include "shoal/npy.h"
#include "tasks/predictor.h"
#include "tasks/traced_model.h"

namespace shoal::tasks {
namespace {

/// Throws unless `x` is a batch of `input`, with values that its dtype holds.
void check_batch(const Array& x, const serve::NamedInput& input, const std::string& path) {
  if (x.ndim() == 0 || Shape(x.shape().begin() + 1, x.shape().end()) != input.shape) {
    fail("{}: \"{}\" has the shape {}, but the model takes examples of {}. Give those along a first axis.",
         path, input.name, to_string(x.shape()), to_string(input.shape));
  }
  if (is_floating(input.dtype) || x.size() == 0) return;
  if (any(astype(astype(astype(x, DType::f64), input.dtype), x.dtype()) != x).item<int>() != 0 ||
      any(astype(astype(x, input.dtype), DType::f64) != astype(x, DType::f64)).item<int>() != 0)
    fail("{}: \"{}\" has values that the model's {} cannot hold. Pass them as training had them.", path,
         input.name, name_of(input.dtype));
}

Arrays read_inputs(const std::string& path, const serve::Signature& signature) {
  std::vector<serve::NamedInput> wanted = signature.inputs;
  if (wanted.empty()) wanted.push_back({"inputs", signature.dtype, signature.shape});
  if (!has_extension(path, {".npy", ".npz"}))
    fail("{} is no .npy or .npz file, which is what a saved model reads.", path);
  const NamedArrays arrays =
      has_extension(path, {".npz"}) ? data::load_npz(path) : NamedArrays{{"", data::load_npy(path)}};
  Arrays inputs;
  for (const serve::NamedInput& input : wanted) {
    // One array for one input needs no name.
    const auto found = wanted.size() == 1 && arrays.size() == 1 ? arrays.begin() : arrays.find(input.name);
    if (found == arrays.end()) {
      fail("{} has no array \"{}\". Write it with numpy.savez, under the names {}.", path, input.name,
           detail::join(wanted, [](const serve::NamedInput& own) { return own.name; }));
    }
    check_batch(inputs.emplace_back(found->second), input, path);
    if (inputs.back().shape(0) != inputs.front().shape(0))
      fail("{}: \"{}\" has {} examples, but others have {}. Make them equally long.", path, input.name,
           inputs.back().shape(0), inputs.front().shape(0));
  }
  return inputs;
}

std::vector<std::string> output_columns(const serve::Signature& signature) {
  if (!signature.labels.empty()) return class_columns(signature.labels);
  if (signature.outputs() == 1) return {"prediction"};
  std::vector<std::string> columns;
  for (std::int64_t i = 0; i < signature.outputs(); ++i) columns.push_back(fmt::format("output_{}", i));
  return columns;
}

class TracedKind final : public DataKind {
  TrainingData read_training(const RunSettings& /*settings*/, SavedModel& /*model*/) const override {
    fail_without_loss();
  }

  [[nodiscard]] TrainingData read_parts(const EvaluateOptions& /*options*/, const SavedModel& /*model*/,
                                        const data::Holdout& /*holdout*/, const Log& /*log*/) const override {
    fail_without_loss();
  }

  [[nodiscard]] serve::Signature signature(const SavedModel& model,
                                           const std::string& /*name*/) const override {
    return model.traced.value().signature;
  }

  void predict(const PredictOptions& options, const SavedModel& /*model*/, Predictor& predictor,
               const Observer& observer) const override {
    if (!options.id.empty())
      fail("--id is for tables, and {} reads arrays. Leave it out.", options.models.folders.front());
    const serve::Signature& signature = predictor.signature();
    if (signature.outputs() > data::kMaxColumns) {
      fail(
          "the model gives {} for each example, and predict writes at most {}. Save a forward pass that "
          "reduces them, or use serve.",
          count_of(signature.outputs(), "value"), count_of(data::kMaxColumns, "column"));
    }
    for (const std::filesystem::path& file : numpy_files(options.data))
      predict_rows(read_inputs(file.string(), signature), predictor, observer);
  }

  static void predict_rows(const Arrays& inputs, Predictor& predictor, const Observer& observer) {
    const serve::Signature& signature = predictor.signature();
    const std::int64_t step = std::min(predictor.batch(), data::kMaxColumns / signature.outputs());
    Predictions part{output_columns(signature), {}, !signature.labels.empty()};
    observer.on_predictions(part);
    const std::int64_t rows = inputs.front().shape(0);
    for (std::int64_t first = 0; first < rows; first += step) {
      const Arrays batch = tree_map(
          [&](const Array& x) { return slice_in_dim(x, first, std::min(rows, first + step)); }, inputs);
      const std::vector<float> values = predictor(pack_inputs(signature, batch)).outputs.to_vector<float>();
      part.rows.clear();
      for (auto row = values.begin(); row != values.end(); row += signature.outputs()) {
        std::vector<Setting>& cells = part.rows.emplace_back();
        if (signature.labels.empty()) {
          std::transform(row, row + signature.outputs(), std::back_inserter(cells),
                         [](double value) { return Setting(value); });
        } else {
          add_class_cells(cells, signature.labels, {row, row + signature.outputs()});
        }
      }
      observer.on_predictions(part);
    }
  }

  [[noreturn]] static void fail_without_loss() {
    fail(
        "a saved model has only its forward pass. Use predict or serve, or score and train it in the program "
        "that saved it.");
  }
};

}  // namespace

const DataKind& traced_kind() {
  static const TracedKind kind;
  return kind;
}

}  // namespace shoal::tasks
