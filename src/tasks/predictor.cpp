#include "tasks/predictor.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shoal::tasks {

Predictor::Predictor(const ModelSet& models, serve::EnsembleOptions options)
    : members_(members_of(models)),
      options_(std::move(options)),
      signature_(serve::joint_signature(members_)),
      front_{.spec = models.front().model.spec,
             .data_notes = models.front().model.data_notes,
             .traced = models.front().model.traced},
      missed_rows_(models.size()) {
  if (std::ranges::any_of(models, [&](const NamedModel& named) {
        return named.model.traced.has_value() != front_.traced.has_value();
      }))
    fail(
        "a saved model and a built-in one read files differently, so only `shoal serve` joins them. Leave "
        "one out.");
  front_.spec.input = signature_.shape;
  if (!signature_.table) return;
  front_.data_notes[kTableKey] = signature_.table->to_json();
  front_.spec.embeddings = signature_.table->embeddings();
}

serve::Prediction Predictor::operator()(const Array& inputs) {
  if (!ensemble_ || ensemble_->signature().dtype != inputs.dtype()) {
    for (serve::Member& member : members_) member.signature.dtype = inputs.dtype();
    ensemble_.emplace(members_, options_);
  }
  serve::Prediction prediction = (*ensemble_)(inputs);
  for (std::size_t i = 0; i < members_.size(); ++i)
    missed_rows_[i] += prediction.members[i].defined() ? 0 : inputs.shape(0);
  return prediction;
}

void Predictor::for_each_batch(
    const Source& source, const std::function<void(const data::Examples&, const serve::Prediction&)>& take) {
  std::vector<std::int64_t> indices;
  for (std::int64_t first = 0; first < source.size; first += batch()) {
    indices.resize(static_cast<std::size_t>(std::min(batch(), source.size - first)));
    std::iota(indices.begin(), indices.end(), first);
    const data::Examples examples = source.read(indices);
    take(examples, (*this)(examples.inputs));
  }
}

void Predictor::report_missing(const Log& log) const {
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (missed_rows_[i] == 0) continue;
    log(fmt::format(
        "warning: {} was dead or slow for {}, which the others answered. If it is only slow, raise "
        "--member-timeout.",
        members_[i].name, count_of(missed_rows_[i], "row")));
  }
}

}  // namespace shoal::tasks
