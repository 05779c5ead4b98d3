#include "shoal/generation.h"

#include <map>
#include <set>

#include <gmock/gmock.h>

#include "shoal/core.h"
#include "shoal/lora.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::models {
namespace {

/// Its large weights make each token depend on the text, and on the last bits of the logits.
LanguageModel random_language_model(const std::string& kind, std::int64_t width = 16) {
  const data::Vocabulary vocabulary("abcdeü");
  const Spec spec{.kind = kind,
                  .outputs = vocabulary.size() + 2,
                  .layers = 2,
                  .heads = kind == "lstm" ? 0 : 4,
                  .width = width,
                  .context = 600};
  auto drawn = [seed = std::uint64_t{0}](const Array& leaf) mutable {
    return 0.5 * random::normal(random::key(seed++), leaf.shape());
  };
  return {spec, tree_map(drawn, Network::init(random::key(0), spec)), vocabulary};
}

std::string text_of(const LanguageModel& model, const TextRequest& request,
                    const std::vector<Device>& on = {}) {
  std::string text;
  continue_text(model, request, [&](const std::string& part) { text += part; }, on);
  return text;
}

/// Limits the memory of all devices while it lives.
class MemoryLimit {
 public:
  explicit MemoryLimit(std::int64_t bytes) {
    for (const Device& device : devices()) device.limit_memory(bytes);
  }
  MemoryLimit(const MemoryLimit&) = delete;
  MemoryLimit& operator=(const MemoryLimit&) = delete;
  ~MemoryLimit() {
    for (const Device& device : devices()) device.limit_memory(0);
  }
};

/// A text joins at each step. Some outgrow their first cache, and one its context.
void expect_texts_as_alone(const LanguageModel& model, int count) {
  std::vector<TextRequest> requests;
  for (int i = 0; i < count; ++i) {
    const int prompt = i == 2 ? 590 : i % 3 == 0 ? 245 + i : 1 + i;
    requests.push_back({.prompt = std::string(prompt, static_cast<char>('a' + i % 5)),
                        .length = 30 - i,
                        .temperature = 3,
                        .seed = static_cast<std::uint64_t>(i)});
  }
  std::map<std::int64_t, std::string> texts;
  std::size_t most_at_once = 0;
  {
    TextGenerator generator(model);
    for (int added = 0, ended = 0; ended < count;) {
      if (added < count) generator.add(requests[added++]);
      const std::vector<TextUpdate> updates = generator.step();
      most_at_once = std::max(most_at_once, updates.size());
      for (const TextUpdate& update : updates) {
        texts[update.id] += update.text;
        ended += update.end == TextUpdate::End::not_yet ? 0 : 1;
      }
    }
  }
  EXPECT_GT(most_at_once, 1U);
  for (int i = 0; i < count; ++i) EXPECT_EQ(texts[i], text_of(model, requests[i])) << i;
}

TEST(TextGenerator, NoTextDependsOnItsNeighbours) {
  for (const char* kind : {"llama", "gpt", "lstm"}) {
    SCOPED_TRACE(kind);
    expect_texts_as_alone(random_language_model(kind), 7);
  }
}

TEST(TextGenerator, TextsWaitWhereTheirCachesDoNotFitTogether) {
  const LanguageModel model = random_language_model("llama");
  const MemoryLimit limit(2 << 20);
  expect_texts_as_alone(model, 7);
}

TEST(TextGenerator, ABurstOfLongPromptsBeginsAsMemoryAllows) {
  const LanguageModel model = random_language_model("llama");
  const MemoryLimit limit(devices().front().memory().in_use + (2 << 20));
  TextGenerator generator(model);
  constexpr int kPrompts = 20;
  for (int i = 0; i < kPrompts; ++i) generator.add({.prompt = std::string(520, 'a'), .length = 3});
  int ended = 0;
  for (int step = 0; step < 10 * kPrompts; ++step)
    ended +=
        static_cast<int>(std::ranges::count(generator.step(), TextUpdate::End::length, &TextUpdate::end));
  EXPECT_EQ(ended, kPrompts);
}

TEST(TextGenerator, WeightsThatExceedOneDeviceAreSplitOverSeveral) {
  const test::ScratchFolder folder;
  const Spec spec{.kind = "llama", .outputs = 8, .layers = 2, .heads = 4, .width = 256, .context = 16};
  save_pretrained(folder / "llama",
                  {spec, Network::init(random::key(0), spec), data::Vocabulary("abcdefgh")});
  const auto deferred = [&] { return load_pretrained(folder / "llama"); };
  const TextRequest request{.prompt = "abc", .length = 8};
  const std::string expected = text_of(deferred(), request);
  // The weights take 6 MiB.
  const MemoryLimit limit(4 << 20);
  EXPECT_EQ(text_of(deferred(), request), expected);
  EXPECT_TRUE(test::throws<OutOfMemory>([&] { text_of(deferred(), request, {devices().front()}); },
                                        {"weights take"}));
}

TEST(TextGenerator, EndsBeforeAStopAndWithinTheContext) {
  const LanguageModel model = random_language_model("llama");
  const std::string whole = text_of(model, {.prompt = "a", .length = 80, .temperature = 9});
  const std::size_t place = whole.find("ü", 20);
  const std::string stop = whole.substr(place, whole.find('a', place) + 1 - place);
  EXPECT_EQ(text_of(model, {.prompt = "a", .length = 80, .stop = {"never", stop}, .temperature = 9}),
            whole.substr(0, whole.find(stop)));
  EXPECT_EQ(text_of(model, {.prompt = "a", .length = 80, .stop = {whole + 'x'}, .temperature = 9}), whole);
  const auto ignore = [](const std::string& /*part*/) {};
  EXPECT_EQ(continue_text(model, {.prompt = std::string(598, 'a'), .ends_with_context = true}, ignore), 3);
  EXPECT_EQ(continue_text(model, {.prompt = "a", .length = 0}, ignore), 0);
  EXPECT_TRUE(
      test::throws([&] { text_of(model, {.prompt = std::string(601, 'a'), .needs_whole_prompt = true}); },
                   {"601 tokens", "600"}));
}

TEST(TextGenerator, TopPAndThePenaltiesChooseAmongTheTokens) {
  LanguageModel model = random_language_model("lstm");
  // The padding of the vocabulary is the likeliest, and is never drawn.
  NamedArrays weights = tree_to_named(tree_map(zeros_like, model.network));
  weights["model.head.bias"] = log(array({0.1F, 0.4F, 0.05F, 0.3F, 0.1F, 0.05F, 9.0F, 9.0F}));
  model.network = tree_from_named(model.network, weights);
  const auto letters_with = [&](double top_p) {
    const std::string text = text_of(model, {.length = 100, .top_p = top_p});
    return std::set(text.begin(), text.end());
  };
  EXPECT_THAT(letters_with(0.3), ::testing::ElementsAre('b'));
  EXPECT_THAT(letters_with(0.6), ::testing::ElementsAre('b', 'd'));
  EXPECT_THAT(letters_with(0.75), ::testing::ElementsAre('a', 'b', 'd'));
  EXPECT_EQ(text_of(model, {.prompt = "b", .length = 3, .temperature = 0, .repetition_penalty = 2}), "dbb");
  EXPECT_EQ(text_of(model, {.prompt = "b", .length = 4, .temperature = 0, .presence_penalty = 0.5}), "bdbb");
  EXPECT_EQ(text_of(model, {.prompt = "b", .length = 4, .temperature = 0, .frequency_penalty = 0.5}), "bdbd");
}

struct TwoLayers {
  nn::Dense hidden;
  std::vector<nn::Dense> heads;
  SHOAL_FIELDS(hidden, heads)

  Array operator()(const Array& x) const { return heads[1](heads[0](relu(hidden(x)))); }
};

TEST(Lora, AdaptsTheChosenLayersOfAnyModelAndMergesIntoThem) {
  const auto dense = [](std::uint64_t seed) { return nn::Dense::init(random::key(seed), 4, 4); };
  const TwoLayers plain{dense(0), {dense(1), dense(2)}};
  const Array x = random::normal(random::key(3), {5, 4});
  TwoLayers adapted = nn::add_lora(plain, random::key(4), {.rank = 2, .alpha = 6, .layers = {"heads.1"}});
  EXPECT_EQ(tree_paths(adapted).size(), tree_paths(plain).size() + 2);
  EXPECT_TRUE(test::same_bits(adapted(x), plain(x)));
  nn::LowRank& lora = adapted.heads[1].lora.value();
  lora.b = ones({2, 4});
  const TwoLayers merged = nn::merge_lora(adapted);
  EXPECT_EQ(tree_paths(merged), tree_paths(plain));
  EXPECT_TRUE(test::all_close(merged.heads[1].weight, plain.heads[1].weight + 3 * matmul(lora.a, lora.b)));
  EXPECT_TRUE(test::all_close(adapted(x), merged(x)));
  EXPECT_TRUE(test::throws([&] { nn::add_lora(plain, random::key(0), {.rank = 2, .layers = {"head"}}); },
                           {"\"head\"", "heads.0"}));
}

}  // namespace
}  // namespace shoal::models
