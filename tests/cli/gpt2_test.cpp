// Folders in the format of Hugging Face's GPT-2. `make check-pretrained` compares the real one with
// transformers.

#include <nlohmann/json.hpp>

#include "cli/fixture.h"
#include "shoal/shoal.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Json = nlohmann::json;

class Gpt2 : public Command {
 protected:
  static constexpr int kEnd = 260;

  /// Byte b is token b. Then come " s", "al", " sw" and "aa".
  Gpt2() {
    Json tokens{{"Ġs", 256}, {"al", 257}, {"Ġsw", 258}, {"aa", 259}, {"<|endoftext|>", kEnd}};
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
      tokens[code < 128 ? std::string{static_cast<char>(code)}
                        : std::string{static_cast<char>(0xC0 | code >> 6),
                                      static_cast<char>(0x80 | (code & 63))}] = byte;
    }
    write_file(folder / "words/vocab.json", tokens.dump());
    write_file(folder / "words/merges.txt", "#version: 0.2\nĠ s\na l\nĠs w\na a\n");
    const models::Spec spec{
        .kind = "gpt", .outputs = kEnd + 1, .layers = 2, .heads = 2, .width = 16, .context = 32};
    models::save_gpt2(folder / "hub", {spec, models::Network::init(random::key(1), spec),
                                       data::Vocabulary::read(folder / "words")});
  }

  [[nodiscard]] NamedArrays tensors(const std::string& model) const {
    return load_weights(folder / model / "model.safetensors").arrays;
  }
  double loss(const std::string& model, const std::string& data) {
    return Json::parse(run("eval " + model + " --json --whole --data " + data).out)["loss"];
  }
};

TEST_F(Gpt2, TheTokenizerJoinsBytesWithinWords) {
  for (const char* source : {"words", "hub"}) {
    const data::Vocabulary vocabulary = data::Vocabulary::read(folder / source);
    EXPECT_THAT(vocabulary.encode("a swal"), ElementsAre('a', 258, 257));
    // The earlier merge wins, then the one further left; and the last of several spaces goes with the word.
    EXPECT_THAT(vocabulary.encode("aal aaa  s"), ElementsAre('a', 257, ' ', 259, 'a', ' ', 256));
    EXPECT_THAT(vocabulary.encode("a<|endoftext|>lü"), ElementsAre('a', kEnd, 'l', 0xC3, 0xBC));
    const std::string text = "It's 12\u00A0°C\r\n\t in 東京 🐟<|endoftext|>" + std::string(100'000, 'a');
    EXPECT_EQ(vocabulary.decode(vocabulary.encode(text)), text);
    EXPECT_EQ(vocabulary.decode(std::array{int{'a'}, 0xC3}), "a\uFFFD");
  }
}

TEST_F(Gpt2, FineTuningLowersTheLossAndExportsWhatItLearnt) {
  const double before = loss("--init hub", "text.txt");
  run("train gpt2 --init hub --data text.txt --context 8 --steps 30 --lr 0.01 --warmup-steps 0 --frozen "
      "positions,blocks.0-0.attention --mesh tensor=2,pipe=2 --out run");
  run("train --resume --steps 40 --devices 1 --out run");
  EXPECT_LT(loss("run", "text.txt"), before - 1);
  run("export run --out tuned");
  EXPECT_EQ(loss("tuned", "text.txt"), loss("run", "text.txt"));
  EXPECT_EQ(run("generate tuned --prompt ü --length 50 --top-k 3").out,
            run("generate run --prompt ü --length 50 --top-k 3").out);
  for (const auto& [name, frozen] : {std::pair{"wpe.weight", true},
                                     {"h.0.attn.c_attn.weight", true},
                                     {"h.1.mlp.c_fc.bias", false},
                                     {"ln_f.weight", false}}) {
    const std::string key = std::string("transformer.") + name;
    EXPECT_EQ(static_cast<bool>(same_bits(tensors("tuned").at(key), tensors("hub").at(key))), frozen) << name;
  }
  EXPECT_THAT(attempt("export run --out run").err, HasSubstr("run/model.safetensors exists"));
}

TEST_F(Gpt2, AModelOfCharactersIsExportedToo) {
  run("train gpt-tiny --data text.txt --width 16 --layers 1 --context 8 --steps 3 --out run");
  run("export run --out characters");
  EXPECT_EQ(run("generate characters --length 20").out, run("generate run --length 20").out);
}

TEST_F(Gpt2, OnlyCompletionsCount) {
  std::string lines;
  for (int i = 0; i < 20; ++i)
    lines += Json{{"prompt", i % 2 == 0 ? "x=" : "why="}, {"completion", i % 2 == 0 ? "no" : "yes"}}.dump() +
             "\n\n";
  const data::Completions read = data::read_completions(write_file(folder / "pairs.jsonl", lines), 32,
                                                        data::Vocabulary::read(folder / "hub"));
  const data::Examples first = read.training.read(std::vector<std::int64_t>{0});
  EXPECT_THAT(first.targets.to_vector<int>(), ElementsAre('=', 'n', 'o', kEnd, 0, 0, 0));
  EXPECT_THAT(first.mask.to_vector<int>(), ElementsAre(0, 1, 1, 1, 0, 0, 0));
  EXPECT_EQ(read.validation.size, 2);

  run("train gpt2 --init hub --data pairs.jsonl --steps 150 --lr 0.01 --warmup-steps 0 --out run");
  EXPECT_EQ(run("generate run --prompt why= --temperature 0").out, "why=yes\n");
  EXPECT_THAT(attempt("train gpt2 --init hub --data pairs.jsonl --context 4 --out short").err,
              AllOf(HasSubstr("pairs.jsonl:3"), HasSubstr("--context")));
  write_file(folder / "pairs.jsonl", lines + R"({"prompt": "a"})");
  EXPECT_THAT(attempt("eval hub --data pairs.jsonl").err,
              HasSubstr("pairs.jsonl:41: \"completion\" is missing"));
}

TEST_F(Gpt2, ForeignWeightsAreCheckedByName) {
  const NamedArrays good = tensors("hub");
  const auto complaint = [&](const std::string& name, const Array& value) {
    NamedArrays changed = good;
    changed[name] = value;
    save_weights(folder / "hub/model.safetensors", {changed});
    const Outcome outcome = attempt("generate hub --length 1");
    EXPECT_EQ(outcome.status, outcome.err.empty() ? 0 : 2);
    return outcome.err;
  };
  EXPECT_THAT(complaint("transformer.h.1.ln_2.bias", {}), HasSubstr("lacks the tensor \"h.1.ln_2.bias\""));
  EXPECT_THAT(complaint("transformer.wpe.weight", zeros({16, 32})),
              AllOf(HasSubstr("\"wpe.weight\""), HasSubstr("[32, 16]")));
  EXPECT_THAT(complaint("h.2.ln_1.bias", zeros({16})), HasSubstr("\"h.2.ln_1.bias\", which is no part"));
  EXPECT_THAT(complaint("lm_head.weight", 2 * good.at("transformer.wte.weight")), HasSubstr("differs from"));
  EXPECT_EQ(complaint("lm_head.weight", good.at("transformer.wte.weight")), "");
  EXPECT_EQ(complaint("h.0.attn.bias", ones({1, 1, 32, 32})), "");
  EXPECT_EQ(complaint("transformer.wte.weight", astype(good.at("transformer.wte.weight"), DType::f16)), "");
  const Json config = Json::parse(read_file(folder / "hub/config.json"));
  for (const Json& change : {Json{{"activation_function", "relu"}}, Json{{"n_inner", 32}}}) {
    Json changed = config;
    changed.update(change);
    write_file(folder / "hub/config.json", changed.dump());
    EXPECT_THAT(attempt("generate hub").err,
                HasSubstr(change.begin().key() + " is " + change.begin()->dump()));
  }
  Json changed = config;
  changed["eos_token_id"] = 10;
  write_file(folder / "hub/config.json", changed.dump());
  EXPECT_THAT(data::Vocabulary::read(folder / "hub").end_tokens(), ElementsAre(10, kEnd));
}

}  // namespace
}  // namespace shoal::test
