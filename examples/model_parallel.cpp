// A model of your own on a mesh of eight devices, none of which ever holds all of it.

#include <iomanip>
#include <iostream>

#include "tagger.h"

namespace {

using example::Tagger;
using shoal::Array;

constexpr int kVocabulary = 101;

void train(const shoal::Mesh& mesh) {
  const Array words = shoal::random::randint(shoal::random::key(1), {512, 8}, 0, kVocabulary);
  const auto data = shoal::data::from_arrays(shoal::data::Examples{words, (3 * words + 1) % kVocabulary});
  // Each device draws only its own part of the weights.
  const Tagger model = shoal::defer([] { return Tagger::init(shoal::random::key(0), kVocabulary, 64, 4); });
  shoal::Trainer trainer(model, &Tagger::loss, shoal::optim::adam(3e-3), data,
                         {.batch = 32, .shards = 4, .steps = 100, .mesh = mesh});
  const shoal::TrainingSummary summary = trainer.fit(data);
  std::cout << std::fixed << std::setprecision(2) << mesh.sizes() << ": accuracy "
            << summary.validation.value().metrics.at("accuracy") << '\n';
}

}  // namespace

int main() {
  try {
    shoal::configure_cpu({.devices = 8});
    train({.data = 8});
    train({.data = 2, .tensor = 2, .pipe = 2, .zero = "optimizer", .splits = Tagger::splits()});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
