#include "tasks/recipe.h"

#include <algorithm>

#include "shoal/model_family.h"

namespace shoal::tasks {
namespace {

/// Below this many training examples, smaller batches give the optimizer enough steps.
constexpr std::int64_t kSmallData = 4096;
constexpr std::int64_t kSmallBatch = 32;
constexpr std::int64_t kMostEpochs = 200;
/// The most that a table's run takes; early stopping usually ends it sooner.
constexpr std::int64_t kTableSteps = 20'000;
/// The least that a run on images takes. Every preset has more on MNIST or CIFAR-10.
constexpr std::int64_t kImageSteps = 1000;
/// Trained weights learn a text by heart within a few passes over it, and fresh ones within some tens.
constexpr std::int64_t kFineTuningPasses = 10;
/// Adapters have a higher rate.
constexpr std::int64_t kLoraPasses = 3;
constexpr std::int64_t kSafePasses = 20;
constexpr std::int64_t kLeastFineTuningSteps = 50;
/// Trained features need only a new head and a little change.
constexpr std::int64_t kTransferSteps = 80;
constexpr std::int64_t kTransferEpochs = 3;
constexpr std::int64_t kPatienceSteps = 400;
constexpr std::int64_t kLeastPatience = 3;
constexpr std::int64_t kMostPatience = 30;

std::int64_t batches_of(std::int64_t examples, std::int64_t batch) { return (examples - 1) / batch + 1; }

bool is_open(const Choices& choices, const char* name) { return choices.text(name).empty(); }
bool length_is_open(const Choices& choices) {
  return is_open(choices, "steps") && is_open(choices, "epochs");
}

/// `per_epoch` is the interval between validations, unless the settings have one.
std::int64_t usual_patience(const RunSettings& settings, std::int64_t per_epoch) {
  const std::int64_t interval = settings.trainer.eval_every > 0 ? settings.trainer.eval_every : per_epoch;
  return std::clamp(kPatienceSteps / interval, kLeastPatience, kMostPatience);
}

void fit_to_table(RunSettings& settings, const Choices& choices, std::int64_t rows) {
  TrainerOptions& trainer = settings.trainer;
  if (is_open(choices, "batch") && rows < kSmallData) trainer.batch = kSmallBatch;
  const std::int64_t per_epoch = batches_of(rows, trainer.batch);
  if (length_is_open(choices))
    trainer.epochs = std::clamp(kTableSteps / per_epoch, trainer.epochs, kMostEpochs);
  if (is_open(choices, "patience")) trainer.patience = usual_patience(settings, per_epoch);
}

/// For trained weights whose head follows the data. Their pictures are large, so their batches are small.
void fit_to_transfer(RunSettings& settings, const Choices& choices, std::int64_t images) {
  TrainerOptions& trainer = settings.trainer;
  if (is_open(choices, "batch")) trainer.batch = kSmallBatch;
  if (length_is_open(choices))
    trainer.epochs = std::max(kTransferEpochs, batches_of(kTransferSteps, batches_of(images, trainer.batch)));
}

void fit_to_images(RunSettings& settings, const Choices& choices, std::int64_t images) {
  if (!settings.init.empty() && !models::find_family(settings.spec.kind).head.empty())
    return fit_to_transfer(settings, choices, images);
  TrainerOptions& trainer = settings.trainer;
  if (is_open(choices, "batch") && is_open(choices, "steps") && images < kSmallData)
    trainer.batch = kSmallBatch;
  if (!length_is_open(choices)) return;
  const std::int64_t per_epoch = batches_of(images, trainer.batch);
  const bool is_small = trainer.epochs * per_epoch < kImageSteps;
  if (is_small) trainer.epochs = std::min(batches_of(kImageSteps, per_epoch), kMostEpochs);
  if (is_open(choices, "patience") && (is_small || !settings.init.empty()))
    trainer.patience = usual_patience(settings, per_epoch);
}

/// A text has an example at every token, so one epoch sees each token many times. A pass sees it once.
void fit_to_text(RunSettings& settings, const Choices& choices, const TrainingData& data) {
  constexpr std::int64_t kLeastValidations = 5;
  TrainerOptions& trainer = settings.trainer;
  const std::int64_t per_pass =
      batches_of(batches_of(data.training.size, std::max<std::int64_t>(data.overlap, 1)), trainer.batch);
  const bool fine_tunes = !settings.init.empty();
  if (fine_tunes && length_is_open(choices))
    trainer.steps = std::min(
        trainer.steps, std::max((settings.spec.lora.rank > 0 ? kLoraPasses : kFineTuningPasses) * per_pass,
                                kLeastFineTuningSteps));
  const std::int64_t steps = total_steps(trainer, data.training.size);
  const bool may_overfit = steps > (fine_tunes ? 2 : kSafePasses) * per_pass;
  const bool sets_patience = may_overfit && length_is_open(choices) && is_open(choices, "patience");
  if (is_open(choices, "eval-every") && (sets_patience || settings.trainer.patience > 0))
    trainer.eval_every = std::min(per_pass, batches_of(steps, kLeastValidations));
  if (!sets_patience) return;
  const std::int64_t interval = settings.trainer.eval_every > 0
                                    ? settings.trainer.eval_every
                                    : batches_of(data.training.size, trainer.batch);
  trainer.patience = fine_tunes ? std::max(kLeastPatience, kLeastPatience * per_pass / interval)
                                : usual_patience(settings, interval);
}

}  // namespace

void fit_recipe(RunSettings& settings, const Choices& choices, const SavedModel& model,
                const TrainingData& data) {
  if (model.spec.reads_text()) return fit_to_text(settings, choices, data);
  if (is_open(choices, "augment") && !model.data_notes.contains(kTableKey) &&
      !model.data_notes.contains(kInputTypeKey) && model.spec.input.size() == 3)
    settings.augment = models::preset(settings.model).augment;
  (model.data_notes.contains(kTableKey) ? fit_to_table : fit_to_images)(settings, choices,
                                                                        data.training.size);
}

}  // namespace shoal::tasks
