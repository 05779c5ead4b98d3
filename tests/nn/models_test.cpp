#include "shoal/models.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "shoal/core.h"
#include "shoal/model_family.h"
#include "support/checks.h"

namespace shoal::models {
namespace {

using test::all_close;
using test::same_bits;
using test::throws;
using Tokens = std::vector<std::int32_t>;

constexpr std::int32_t kClasses = 5;
constexpr std::int64_t kContext = 6;

Spec small(const std::string& kind) {
  Spec spec{.kind = kind, .outputs = kClasses};
  if (!spec.reads_text()) spec.input = {6, 5, 2};
  if (kind == "mlp" || kind == "cnn") spec.hidden = {16, 12};
  if (kind == "cnn" || spec.reads_text()) std::tie(spec.layers, spec.width) = std::pair{2, 8};
  if (spec.reads_text()) spec.context = kContext;
  if (kind == "gpt") spec.heads = 2;
  if (kind == "llama") std::tie(spec.heads, spec.kv_heads) = std::pair{2, 1};
  return spec;
}

/// Ten random examples, and random labels to learn by heart.
std::pair<Array, Array> examples(const Spec& spec) {
  const auto labels = [](std::uint64_t seed, const Shape& shape) {
    return random::randint(random::key(seed), shape, 0, kClasses);
  };
  if (!spec.reads_text()) return {random::normal(random::key(1), {10, 6, 5, 2}), labels(2, {10})};
  // Each label is the token before, which only a model that looks back can tell.
  const Array text = labels(1, {10, kContext});
  return {text, pad(slice_in_dim(text, 0, kContext - 1, 1), {{0, 0}, {1, 0}})};
}

Array logits_of(const Network& network, const Array& x) {
  nn::Pass pass = nn::Pass::evaluation();
  return network(x, pass);
}

Array loss_of(const Network& network, const Array& x, const Array& y) {
  return nn::cross_entropy(logits_of(network, x), y).mean();
}

class EveryModel : public ::testing::TestWithParam<std::string> {
 protected:
  const Spec spec = small(GetParam());
  const Network network = Network::init(random::key(0), spec);
};

TEST_P(EveryModel, HasTheParametersThatWereCounted) {
  std::int64_t count = 0;
  for (const Array& leaf : tree_leaves(network)) count += leaf.size();
  EXPECT_EQ(count, parameter_count(spec));
}

TEST_P(EveryModel, GradientMatchesAFiniteDifference) {
  const std::pair<Array, Array> data = examples(spec);
  const auto loss = [&](const Network& n) { return loss_of(n, data.first, data.second); };
  std::uint64_t seed = 10;
  const auto draw = [&](const Array& leaf) {
    return astype(random::normal(random::key(seed++), leaf.shape()), DType::f64);
  };
  const auto moved = [](const Network& from, const Network& toward, double by) {
    return tree_map([&](const Array& a, const Array& b) { return a + by * b; }, from, toward);
  };
  // Biases of exactly zero would put dead units on the kink of the ReLU.
  const Network point = moved(network, tree_map(draw, network), 0.1);
  const Network direction = tree_map(draw, network);

  double slope = 0;
  const auto project = [](const Array& g, const Array& d) { return sum(g * d); };
  for (const Array& part : tree_leaves(tree_map(project, grad(loss)(point), direction))) {
    slope += part.item<double>();
  }
  const Array rise = loss(moved(point, direction, 1e-6)) - loss(moved(point, direction, -1e-6));
  EXPECT_NEAR(slope, rise.item<double>() / 2e-6, 1e-6);
}

TEST_P(EveryModel, LearnsASmallBatchWithOneCompilation) {
  constexpr int kSteps = 200;
  const optim::Optimizer optimizer = make_optimizer(
      {.learning_rate = 0.02, .warmup_steps = 10, .final_fraction = 0.1, .clip_norm = 1}, kSteps);
  const std::pair<Array, Array> data = examples(spec);
  const auto step = jit([&](const Network& params, const optim::State& state) {
    auto [updates, next] = optimizer.update(grad(&loss_of)(params, data.first, data.second), state, params);
    return std::pair{optim::apply_updates(params, updates), next};
  });
  std::pair trained{network, optimizer.init(network)};
  for (int i = 0; i < kSteps; ++i) trained = step(trained.first, trained.second);
  EXPECT_GT(loss_of(network, data.first, data.second).item<double>(), 1);
  EXPECT_LT(loss_of(trained.first, data.first, data.second).item<double>(), 0.1);
  EXPECT_EQ(step.compile_count(), 1U);
}

TEST_P(EveryModel, DropoutActsInTrainingAlone) {
  Spec with_dropout = spec;
  with_dropout.dropout = 0.5;
  if (spec.kind == "linear") {
    EXPECT_TRUE(throws([&] { validate(with_dropout); }, {"dropout", "mlp"}));
    return;
  }
  const Network dropping = Network::init(random::key(0), with_dropout);
  const Array x = examples(spec).first;
  nn::Pass pass = nn::Pass::training(nn::example_keys(random::key(3), arange(10)));
  EXPECT_TRUE(same_bits(logits_of(dropping, x), logits_of(network, x)));
  EXPECT_FALSE(all_close(dropping(x, pass), logits_of(network, x), 1e-3));
}

std::string kind_name(const ::testing::TestParamInfo<std::string>& kind) { return kind.param; }
INSTANTIATE_TEST_SUITE_P(Kinds, EveryModel, ::testing::Values("linear", "mlp", "cnn", "gpt", "llama", "lstm"),
                         kind_name);

TEST(Network, ScalesBytesToTheUnitInterval) {
  const Network network = Network::init(random::key(0), small("cnn"));
  const Array pixels = random::randint(random::key(1), {3, 6, 5, 2}, 0, 256);
  EXPECT_TRUE(all_close(logits_of(network, astype(pixels, DType::u8)), logits_of(network, pixels / 255)));
}

TEST(Network, KeepsThePathsThatCheckpointsUse) {
  const std::vector<std::pair<std::string, std::string>> paths{{"mlp", "model.layers.2.bias"},
                                                               {"cnn", "model.stages.1.weight"},
                                                               {"gpt", "model.blocks.1.attention.qkv.weight"},
                                                               {"lstm", "model.layers.1.recurrent.weight"}};
  for (const auto& [kind, path] : paths) {
    EXPECT_TRUE(tree_to_named(Network::init(random::key(0), small(kind))).contains(path)) << path;
  }
}

TEST(Preset, HasTheSizeOfItsNamesake) {
  const auto count = [](const std::string& name, const Shape& input, std::int64_t outputs) {
    Spec spec = preset(name).spec;
    std::tie(spec.input, spec.outputs) = std::pair{input, outputs};
    return parameter_count(spec);
  };
  EXPECT_EQ(count("mlp", {28, 28, 1}, 10), 535'818);
  EXPECT_EQ(count("cnn", {28, 28}, 10), 421'642);
  EXPECT_EQ(count("gpt2", {}, 50'257), 124'439'808);
  for (const std::string& name : preset_names()) {
    const Recipe recipe = preset(name).recipe;
    EXPECT_GT(count(name, {28, 28}, 10), 0) << name;
    EXPECT_NE(recipe.steps > 0, recipe.epochs > 0) << name;
    EXPECT_NO_THROW(make_optimizer(recipe, 1000)) << name;
  }
  EXPECT_EQ(preset("gpt").spec, preset("gpt-tiny").spec);
  EXPECT_TRUE(throws([] { preset("lenet"); }, {"lenet", "gpt-small"}));
}

/// It has no cache, and counts its training passes.
struct Bigrams {
  nn::Embedding logits;
  Array passes;
  SHOAL_FIELDS(logits, passes)

  Array operator()(const Array& ids, nn::Pass& pass) {
    if (pass.is_training()) passes = passes + 1;
    return logits(ids);
  }
};

Network init_bigrams(Keys& /*keys*/, const Spec& spec) {
  const Array next = (arange(spec.outputs) + 1) % static_cast<int>(spec.outputs);
  return Network::of(spec, Bigrams{{one_hot(next, spec.outputs)}, zeros({})});
}

TEST(Family, OfAProgramsOwnKeepsItsStateAndGenerates) {
  const Family family{
      .kind = "bigrams",
      .inputs = Inputs::tokens,
      .presets = {{"bigrams",
                   {.spec = {.outputs = kClasses, .context = 3}, .recipe = {.batch = 1, .steps = 1}}}},
      .init = init_bigrams};
  register_family(family);
  EXPECT_TRUE(throws([&] { register_family(family); }, {"bigrams", "already"}));
  Network network = Network::init(random::key(0), preset("bigrams").spec);
  EXPECT_EQ(parameter_count(preset("bigrams").spec), kClasses * kClasses + 1);

  Generator generator(network, {1}, {.temperature = 0});
  for (const int expected : {2, 3, 4, 0, 1}) EXPECT_EQ(generator.next(), expected);
  EXPECT_EQ(generator.compile_count(), 1U);

  const Array ids(Tokens{1}, {1, 1});
  nn::Pass pass = nn::Pass::training(nn::example_keys(random::key(0), arange(1)));
  network(ids, pass);
  EXPECT_EQ(tree_to_named(network).at("model.passes").item<float>(), 1);
  EXPECT_TRUE(throws([&] { std::as_const(network)(ids, pass); }, {"state", "const"}));
}

TEST(Spec, NamesTheSizeAtFault) {
  const auto changed = [](const std::string& kind, std::int64_t Spec::* size, std::int64_t value) {
    Spec spec = small(kind);
    spec.*size = value;
    return [spec] { validate(spec); };
  };
  EXPECT_TRUE(throws(changed("gpt", &Spec::heads, 3), {"width of 8", "3 heads"}));
  EXPECT_TRUE(throws(changed("gpt", &Spec::context, 0), {"context is 0"}));
  EXPECT_TRUE(throws(changed("gpt", &Spec::width, 1LL << 62), {"parameters"}));
  EXPECT_TRUE(throws(changed("lstm", &Spec::layers, 1'000'000'000), {"layers", "at most"}));
  EXPECT_TRUE(throws(changed("cnn", &Spec::layers, 3), {"[6, 5, 2]", "2 times"}));
  EXPECT_TRUE(throws(changed("mlp", &Spec::heads, 4), {"heads", "Leave it out"}));
  EXPECT_TRUE(throws([] { validate({.kind = "tree"}); }, {"tree", "lstm"}));
}

TEST(Recipe, WarmsUpThenDecaysWhateverTheLength) {
  const Recipe recipe = preset("gpt-tiny").recipe;
  const auto rate = [&](std::int64_t total, int step) {
    return make_schedule(recipe, total)(step).item<double>();
  };
  EXPECT_NEAR(rate(2000, 0), 1e-3 / 101, 1e-9);
  EXPECT_NEAR(rate(2000, 100), 1e-3, 1e-9);
  EXPECT_NEAR(rate(2000, 2000), 1e-4, 1e-9);
  EXPECT_NEAR(rate(50, 5), 1e-3, 1e-9);
  EXPECT_NEAR(rate(50, 50), 1e-4, 1e-9);
  EXPECT_EQ(make_schedule({.warmup_steps = 100}, 50)(49).item<double>(), rate(2000, 49));
  EXPECT_TRUE(throws([] { make_schedule({.learning_rate = -1}, 10); }, {"learning rate is -1"}));
}

TEST(Recipe, EachOptimizerNameIsADifferentRule) {
  std::set<float> ends;
  for (const char* name : {"sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw"}) {
    const auto optimizer = make_optimizer({.optimizer = name, .learning_rate = 0.1, .weight_decay = 0.1}, 2);
    Array x = full({}, 3);
    optim::State state = optimizer.init(x);
    for (int step = 0; step < 2; ++step) {
      auto [update, next] = optimizer.update(x, state, x);
      x = x + update;
      state = std::move(next);
    }
    EXPECT_LT(x.item<float>(), 3) << name;
    EXPECT_TRUE(ends.insert(x.item<float>()).second) << name;
  }
  EXPECT_TRUE(throws([] { make_optimizer({.optimizer = "lion"}, 1); }, {"lion", "adamw"}));
}

class TextModel : public ::testing::TestWithParam<std::string> {
 protected:
  [[nodiscard]] Tokens generate(const Tokens& prompt, const SamplingOptions& options, int count) const {
    Generator generator(network, prompt, options);
    Tokens text;
    for (int i = 0; i < count; ++i) text.push_back(generator.next());
    // A gpt compiles for the prompt, for one more token, and for a full window.
    EXPECT_LE(generator.compile_count(), GetParam() == "lstm" ? 1U : 3U);
    return text;
  }

  [[nodiscard]] Array next_logits(Tokens text) const {
    if (GetParam() != "lstm" && text.size() > kContext) text.erase(text.begin(), text.end() - kContext);
    return logits_of(network, Array(text, {1, std::ssize(text)}))[0][-1];
  }

  // Large weights make the likeliest token depend on the text.
  const Network network =
      tree_map([seed = std::uint64_t{0}](
                   const Array& leaf) mutable { return random::normal(random::key(seed++), leaf.shape()); },
               Network::init(random::key(0), small(GetParam())));
};

TEST_P(TextModel, DoesNotSeeTheFuture) {
  const Array logits = logits_of(network, Array(Tokens{1, 2, 3, 4, 1, 2, 0, 4}, {2, 4}));
  EXPECT_TRUE(all_close(logits[0][1], logits[1][1]));
  EXPECT_FALSE(all_close(logits[0][3], logits[1][3]));
}

TEST_P(TextModel, GeneratesWhatAFullPassPredictsBeyondTheContext) {
  const SamplingOptions options{.seed = 5, .temperature = 3};
  for (Tokens text : {Tokens{3}, Tokens{0, 1, 2, 3, 4, 4, 3, 2}}) {
    std::set<std::int32_t> seen;
    int position = 0;
    for (const std::int32_t token : generate(text, options, 12)) {
      const Array key = random::fold_in(random::key(options.seed), position++);
      EXPECT_EQ(token, random::categorical(key, next_logits(text) / 3).item<std::int32_t>());
      text.push_back(token);
      seen.insert(token);
    }
    EXPECT_GT(seen.size(), 1U);
  }
}

TEST_P(TextModel, SamplesWithinItsLimits) {
  Tokens text{1, 2};
  const Tokens greedy = generate(text, {.temperature = 0}, 10);
  EXPECT_EQ(greedy[0], argmax(next_logits(text)).item<std::int32_t>());
  EXPECT_EQ(generate(text, {.temperature = 100, .top_k = 1}, 10), greedy);
  EXPECT_EQ(generate(text, {.temperature = 1e-300}, 10), greedy);
  EXPECT_NE(generate(text, {.seed = 1, .temperature = 100}, 20), generate(text, {.temperature = 100}, 20));

  std::set<std::ptrdiff_t> ranks;
  for (const std::int32_t token : generate(text, {.temperature = 100, .top_k = 2}, 20)) {
    const Tokens order = argsort(-next_logits(text)).to_vector<std::int32_t>();
    ranks.insert(std::ranges::find(order, token) - order.begin());
    text.push_back(token);
  }
  EXPECT_EQ(ranks, (std::set<std::ptrdiff_t>{0, 1}));
}

TEST_P(TextModel, RefusesWhatItCannotContinue) {
  const auto first_token = [](const Network& model, const Tokens& prompt, const SamplingOptions& options) {
    return [=] { return Generator(model, prompt, options).next(); };
  };
  EXPECT_TRUE(throws(first_token(network, {}, {}), {"prompt is empty"}));
  EXPECT_TRUE(throws(first_token(network, {1, 5}, {}), {"token 5", "0 to 4"}));
  EXPECT_TRUE(throws(first_token(network, {1}, {.temperature = -1}), {"temperature is -1"}));
  EXPECT_TRUE(throws(first_token(Network::init(random::key(0), small("mlp")), {1}, {}), {"gpt or an lstm"}));
  const Network broken = tree_map([](const Array& leaf) { return leaf * std::nan(""); }, network);
  EXPECT_TRUE(throws<Diverged>(first_token(broken, {1}, {}), {"not finite"}));
}

INSTANTIATE_TEST_SUITE_P(Kinds, TextModel, ::testing::Values("gpt", "llama", "lstm"), kind_name);

}  // namespace
}  // namespace shoal::models
