#pragma once

// A user's own model, with batch norm and dropout, and data that it can learn.

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shoal/shoal.h"
#include "support/checks.h"

namespace shoal::test {

inline std::vector<Device> first_devices(int count) {
  if (count > device_count()) throw Error("run the tests with SHOAL_CPU_DEVICES=8");
  return {devices().begin(), devices().begin() + count};
}

struct Classifier {
  nn::Dense encoder;
  nn::BatchNorm norm;
  nn::Dropout dropout{0.25};
  nn::Dense head;
  SHOAL_FIELDS(encoder, norm, dropout, head)

  static Classifier init(std::int64_t width = 16) {
    return {.encoder = nn::Dense::init(random::key(1), 4, width),
            .norm = nn::BatchNorm::init(width),
            .head = nn::Dense::init(random::key(2), width, 4)};
  }

  static nn::Loss loss(Classifier& model, const data::Examples& batch, nn::Pass& pass) {
    const Array hidden = relu(model.norm(model.encoder(batch.inputs), pass));
    return nn::cross_entropy(model.head(model.dropout(hidden, pass)), batch.targets);
  }
};

/// The class of a point is its largest coordinate.
inline data::Source<data::Examples> points(std::int64_t count, std::uint64_t seed = 3) {
  const Array inputs = random::normal(random::key(seed), {count, 4});
  return data::from_arrays(data::Examples{inputs, argmax(inputs)});
}

using ClassifierTrainer = Trainer<Classifier, data::Examples>;

inline ClassifierTrainer classifier_trainer(TrainerOptions options) {
  return {Classifier::init(), &Classifier::loss, optim::adam(0.02), points(100), std::move(options)};
}

template <class Tree>
::testing::AssertionResult same_weights(const Tree& actual, const Tree& expected) {
  const NamedArrays got = tree_to_named(actual);
  for (const auto& [path, leaf] : tree_to_named(expected)) {
    if (auto result = same_bits(got.at(path), leaf); !result) return result << "\nat " << path;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace shoal::test
