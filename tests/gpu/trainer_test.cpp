// A Trainer on one GPU, where a step of one shard is one program.

#include "shoal/trainer.h"

#include <limits>

#include "gpu/helpers.h"
#include "shoal/custom_op.h"
#include "shoal/nn.h"
#include "shoal/optim.h"

namespace shoal::test {
namespace {

constexpr std::int64_t kExamples = 24, kInputs = 64;

struct Classifier {
  Array base = drawn_array({kInputs, 3}, 1), weights = drawn_array({kInputs, 3}, 2),
        bias = drawn_array({3}, 3);
  SHOAL_FIELDS(base, weights, bias)
};

/// A label below zero is meant to be left out, but reaches the cross-entropy all the same.
nn::Loss classifier_loss(const Classifier& model, const data::Examples& batch) {
  const Array logits = matmul(batch.inputs, model.base + model.weights) + model.bias;
  return {sum(where(batch.targets >= 0, softmax_cross_entropy(logits, batch.targets), 0)),
          full({}, static_cast<double>(batch.targets.size()))};
}

data::Examples clean_examples() {
  return {drawn_array({kExamples, kInputs}), device_get(arange(kExamples) % 3)};
}

auto trainer_on(const std::vector<Device>& devices, const data::Examples& examples, int shards = 1) {
  return Trainer(Classifier(), &classifier_loss,
                 optim::chain({optim::clip_by_global_norm(1), optim::adamw(0.1)}),
                 data::from_arrays(examples),
                 {.batch = 4, .shards = shards, .steps = 100, .frozen = {"base"}, .devices = devices});
}

TEST(StepAtOnce, IsOneGraphWithTheBitsOfTwo) {
  auto alone = trainer_on(gpus(1), clean_examples());
  auto with_another = trainer_on(gpus(2), clean_examples());
  for (int step = 0; step < 12; ++step) EXPECT_EQ(alone.step().loss, with_another.step().loss);
  EXPECT_TRUE(same_bits(alone.model().weights, with_another.model().weights));
  EXPECT_FALSE(same_bits(alone.model().weights, Classifier().weights));
  if (const auto graph_launches = simulator_hook<long()>("simulated_graph_launches")) {
    const long before = graph_launches();
    for (int step = 0; step < 20; ++step) alone.step();
    // A batch that is read ahead may land at new addresses, for which there is no graph yet.
    EXPECT_THAT(graph_launches() - before, ::testing::AllOf(::testing::Gt(0), ::testing::Le(20)));
  }
}

TEST(StepAtOnce, LeavesTheWeightsAsTheyWereAfterABadLossOrLabel) {
  const data::Examples clean = clean_examples();
  const Array is_bad = device_get(arange(kExamples) == 11);
  const Array infinite =
      where(reshape(is_bad, {-1, 1}), std::numeric_limits<float>::infinity(), clean.inputs);
  for (const auto& [examples, cause] : {std::pair{data::Examples{infinite, clean.targets}, "loss of step"},
                                        {{clean.inputs, where(is_bad, 7, clean.targets)}, "label 7"},
                                        {{clean.inputs, where(is_bad, -100, clean.targets)}, "label -100"}}) {
    auto trainer = trainer_on(gpus(1), examples);
    Classifier before;
    EXPECT_TRUE(throws<Error>(
        [&] {
          for (int step = 0; step < kExamples; ++step) {
            before = trainer.model();
            trainer.step();
          }
        },
        {cause}));
    EXPECT_GT(trainer.steps_done(), 0) << cause;
    EXPECT_TRUE(same_bits(trainer.model().weights, before.weights)) << cause;
    EXPECT_TRUE(same_bits(trainer.model().bias, before.bias)) << cause;
  }
}

TEST(StepAtOnce, GoesOnAfterAnErrorInTheMiddleOfItsProgram) {
  static bool fails = false;
  static const CustomOp kFallible({.name = "fallible",
                                   .infer = [](const std::vector<ArraySpec>& inputs) { return inputs; },
                                   .kernel =
                                       [](const HostInputs& in, const HostOutputs& out) {
                                         if (fails) throw Error("planted");
                                         std::ranges::copy(in[0].bytes, out[0].bytes.begin());
                                       },
                                   .vjp = [](const Arrays& /*inputs*/, const Arrays& /*outputs*/,
                                             const Arrays& cotangents) { return kFallible(cotangents); }});
  const auto loss = [](Classifier model, const data::Examples& batch) {
    model.weights = kFallible({model.weights})[0];
    return classifier_loss(model, batch);
  };
  const auto weights_after = [&](int failing_step) {
    Trainer trainer(Classifier(), loss, optim::adamw(0.1), data::from_arrays(clean_examples()),
                    {.batch = 4, .shards = 1, .steps = 100, .devices = gpus(1)});
    for (int step = 0; step < 5; ++step) {
      fails = step == failing_step;
      if (fails) {
        EXPECT_TRUE(throws<Error>([&] { trainer.step(); }, {"planted"}));
      }
      fails = false;
      trainer.step();
    }
    return trainer.model().weights;
  };
  const Array undisturbed = weights_after(-1);
  for (const int step : {0, 3}) EXPECT_TRUE(same_bits(weights_after(step), undisturbed)) << step;
}

TEST(TrainerOnGpu, SendsFrozenWeightsOnce) {
  for (const int shards : {1, 2}) {
    auto trainer = trainer_on(gpus(1), clean_examples(), shards);
    trainer.step();
    const std::int64_t before = memory_counters().bytes_to_devices;
    constexpr std::int64_t kSteps = 20;
    for (int step = 0; step < kSteps; ++step) trainer.step();
    // A batch counts when it is made and when it is sent. It has labels, and a few words for its origin.
    const auto batch = static_cast<std::int64_t>(2 * (4 * kInputs + 16) * sizeof(float));
    const auto base = static_cast<std::int64_t>(Classifier().base.nbytes());
    EXPECT_LT((memory_counters().bytes_to_devices - before) / kSteps, batch + base / 2) << shards;
  }
}

}  // namespace
}  // namespace shoal::test
