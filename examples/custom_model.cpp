// A model of your own on the Trainer: it learns to tell three interleaved spirals apart.
//
// Usage: custom_model [RUN_FOLDER]
// With a folder it writes checkpoints there, and continues from them when it is run again.
// `shoal launch -n 2 -- custom_model` trains in two processes, to the same weights.

#include <cstdint>
#include <iomanip>
#include <iostream>
#include <numbers>

#include "shoal/shoal.h"

namespace {

using shoal::Array;
namespace nn = shoal::nn;
namespace optim = shoal::optim;
namespace rng = shoal::random;

constexpr int kArms = 3;

struct Points {
  Array positions, arms;
  SHOAL_FIELDS(positions, arms)
};

Points spirals(std::uint64_t seed, std::int64_t count) {
  const Array keys = rng::split(rng::key(seed), 3);
  const Array arms = rng::randint(keys[0], {count}, 0, kArms);
  const Array radius = rng::uniform(keys[1], {count}, 0.1, 1);
  const Array angle = 5 * radius + 2 * std::numbers::pi / kArms * arms + 0.2 * rng::normal(keys[2], {count});
  return {shoal::stack({radius * cos(angle), radius * sin(angle)}, 1), arms};
}

/// Any struct of layers and arrays is a model. The field names become the keys in checkpoints.
struct Classifier {
  nn::Dense input, hidden, output;
  nn::BatchNorm norm;
  nn::Dropout dropout;
  SHOAL_FIELDS(input, hidden, output, norm, dropout)

  static Classifier init(const Array& key, std::int64_t width) {
    const Array keys = rng::split(key, 3);
    return {nn::Dense::init(keys[0], 2, width),
            nn::Dense::init(keys[1], width, width),
            nn::Dense::init(keys[2], width, kArms),
            nn::BatchNorm::init(width),
            {.rate = 0.1}};
  }
};

/// The model is not const because batch norm updates its running statistics.
nn::Loss loss(Classifier& model, const Points& batch, nn::Pass& pass) {
  const Array features = relu(model.norm(model.input(batch.positions), pass));
  const Array logits = model.output(model.dropout(gelu(model.hidden(features)), pass));
  return nn::cross_entropy(logits, batch.arms);
}

void train(const char* run_folder) {
  // With a fixed number of shards, the weights come out the same on any number of devices.
  shoal::Trainer trainer(
      Classifier::init(rng::key(0), 64), loss, optim::adamw(optim::cosine_decay_schedule(0.01, 400)),
      shoal::data::from_arrays(spirals(1, 4096)),
      {.batch = 128, .shards = 4, .steps = 400, .out = run_folder, .resume = *run_folder != '\0'});
  trainer.on_step([](const shoal::StepReport& report) {
    if (report.step % 100 == 0 && shoal::process_index() == 0)
      std::cout << "step " << report.step << ": loss " << report.loss << '\n';
  });
  trainer.fit();
  if (shoal::process_index() != 0) return;

  const shoal::Evaluation validation = trainer.evaluate(shoal::data::from_arrays(spirals(2, 1000)));
  std::cout << "validation accuracy " << validation.metrics.at("accuracy") << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  std::cout << std::fixed << std::setprecision(3);
  try {
    shoal::distributed::initialize();
    train(argc > 1 ? argv[1] : "");
  } catch (const shoal::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
