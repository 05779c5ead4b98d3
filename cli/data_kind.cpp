#include "data_kind.h"

#include <utility>

namespace shoal::cli {

Figures DataKind::scores(const BuiltIn& /*model*/, const data::Source<data::Examples>& /*source*/,
                         const Evaluation& evaluation, const EvaluationOptions& /*options*/) const {
  Figures figures{{"loss", figure(evaluation.loss)}};
  for (const auto& [name, value] : evaluation.metrics) figures.emplace_back(name, figure(value));
  return figures;
}

const DataKind& kind_to_train(const TrainSettings& /*settings*/, const BuiltIn& model) {
  return kind_of(model);
}

const DataKind& kind_of(const BuiltIn& model) { return model.spec.reads_text() ? text_kind() : image_kind(); }

EvaluationOptions scoring_options(const BuiltIn& model, std::vector<Device> devices, const WaitLimit& wait) {
  return {2 * model.efficient_examples(), std::move(devices), wait};
}

}  // namespace shoal::cli
