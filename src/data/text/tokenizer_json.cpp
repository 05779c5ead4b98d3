#include "data/text/tokenizer_json.h"

#include <algorithm>
#include <map>

#include "data/text/text_file.h"
#include "io/file.h"
#include "io/json.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kRemedy = "Download the tokenizer again.";

std::pair<std::string, std::string> merge_from(std::string_view line, std::string_view name) {
  const std::size_t space = line.find(' ');
  if (space == std::string_view::npos)
    fail("{}: the merge \"{}\" is not two tokens. {}", name, line.substr(0, 100), kRemedy);
  return {std::string(line.substr(0, space)), std::string(line.substr(space + 1))};
}

/// `added` may repeat tokens of `vocabulary`, which is an object of numbers by token.
TokenTable table_of(const Json& vocabulary, const Json& added, std::string_view name) {
  std::map<std::int64_t, std::string> by_number;
  const auto add = [&](const std::string& token, const Json& number) {
    if (token.empty() || !number.is_number_integer() ||
        by_number.try_emplace(number, token).first->second != token)
      fail("{}: the token \"{}\" is empty, or has no number of its own. {}", name, token.substr(0, 100),
           kRemedy);
  };
  TokenTable table;
  for (const auto& [token, number] : vocabulary.items()) add(token, number);
  for (const Json& token : added) {
    add(token.at("content"), token.at("id"));
    const bool is_special = token.value("special", false);
    // Some models leave the flag off markup that people must not be able to type either.
    table.added.push_back({token.at("id"),
                           is_special || token.at("content").get<std::string>().starts_with("<|"),
                           token.value("normalized", !is_special), token.value("lstrip", false),
                           token.value("rstrip", false), token.value("single_word", false)});
  }
  for (auto& [number, token] : by_number) {
    if (number != std::ssize(table.tokens))
      fail("{}: no token has the number {}. {}", name, table.tokens.size(), kRemedy);
    table.tokens.push_back(std::move(token));
  }
  std::ranges::sort(table.added, {}, &AddedToken::number);
  return table;
}

/// The steps of a stage in order. A Sequence has its own under `key`.
std::vector<Json> steps_of(const Json& stage, const char* key) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {stage};
  std::vector<Json> steps;
  for (const Json& part : stage.at(key)) std::ranges::move(steps_of(part, key), std::back_inserter(steps));
  return steps;
}

void read_model(const Json& model, std::string_view name, TokenTable& table) {
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const Json value = model.value(key, Json()); !value.is_null() && value != 0 && value != Json(""))
      refuse_setting(name, key, value);
  }
  for (const Json& merge : model.at("merges"))
    table.merges.push_back(merge.is_string() ? merge_from(merge.get<std::string>(), name)
                                             : merge.get<std::pair<std::string, std::string>>());
  table.ignores_merges = model.value("ignore_merges", false);
  table.falls_back_to_bytes = model.value("byte_fallback", false);
  table.fuses_unknown = model.value("fuse_unk", false);
  if (const Json unknown = model.value("unk_token", Json()); !unknown.is_null()) table.unknown = unknown;
}

void read_post_processor(const Json& step, std::string_view name, TokenTable& table) {
  // ByteLevel only moves offsets.
  if (step.at("type") == "ByteLevel") return;
  if (step.at("type") != "TemplateProcessing") refuse_setting(name, "the post-processor", step.at("type"));
  std::vector<std::int32_t> tokens;
  for (const Json& piece : step.at("single")) {
    if (piece.contains("Sequence")) {
      table.before_text.insert(table.before_text.begin(), tokens.begin(), tokens.end());
      tokens.clear();
      continue;
    }
    for (const Json& number :
         step.at("special_tokens").at(piece.at("SpecialToken").at("id").get<std::string>()).at("ids")) {
      if (!number.is_number_unsigned() || number >= table.tokens.size())
        fail("{}: the post-processor adds a token that does not exist. {}", name, kRemedy);
      tokens.push_back(number);
    }
  }
  table.after_text.insert(table.after_text.end(), tokens.begin(), tokens.end());
}

void read_decoder(const Json& step, std::string_view name, TokenTable& table) {
  const std::string type = step.at("type");
  if (type == "Metaspace") {
    table.space = step.at("replacement");
    table.strips_first_space = prepends_space(step);
  } else if (type == "Replace" && step.at("content") == " " && step.at("pattern").contains("String")) {
    table.space = step.at("pattern").at("String");
  } else if (type == "Strip" && step.at("content") == " " && step.at("start") <= 1 && step.at("stop") == 0) {
    table.strips_first_space = step.at("start") == 1;
  } else if (type != "Fuse" && type != "ByteFallback" && (type != "ByteLevel" || !table.byte_level)) {
    refuse_setting(name, "the decoder", step);
  }
}

/// The tokenizer.json of GPT-2's older files.
std::string from_vocabulary_and_merges(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / "vocab.json", ignored))
    fail("{} has no tokenizer. Download tokenizer.json into it, or vocab.json and merges.txt.",
         folder.string());
  const auto object_in = [&](const char* file) {
    return fs::exists(folder / file, ignored)
               ? parse_object(read_text(folder / file), (folder / file).string(), kRemedy)
               : Json::object();
  };
  Json config = object_in(kTokenizerConfigFile);
  if (const Json kind = config["tokenizer_class"];
      config["add_prefix_space"] == true || config["add_bos_token"] == true ||
      (!kind.is_null() && kind != "GPT2Tokenizer" && kind != "GPT2TokenizerFast"))
    fail("{}: vocab.json does not say how this tokenizer cuts text. Download its tokenizer.json.",
         folder.string());
  const Json vocabulary = object_in("vocab.json");
  Json numbers = object_in("added_tokens.json");
  if (const std::string end(kEndOfText); vocabulary.contains(end)) numbers[end] = vocabulary[end];
  Json added = Json::array();
  for (const auto& [token, number] : numbers.items()) added.push_back({{"content", token}, {"id", number}});
  TokenTable table;
  try {
    table = table_of(vocabulary, added, (folder / "vocab.json").string());
  } catch (const Json::exception& error) {
    fail("{}: added_tokens.json is malformed: {}. {}", folder.string(), error.what(), kRemedy);
  }
  table.byte_level = true;
  const fs::path merges = folder / "merges.txt";
  for_each_line(read_text(merges), [&](std::string_view line, std::int64_t number) {
    if (!line.empty() && (number > 1 || !line.starts_with("#version")))
      table.merges.push_back(merge_from(line, merges.string()));
  });
  return tokenizer_json(table);
}

}  // namespace

TokenTable parse_tokenizer(std::string_view json, std::string_view name) {
  Json file = parse_object(json, name, kRemedy);
  try {
    const Json& model = file.at("model");
    if (model.value("type", "BPE") != "BPE") refuse_setting(name, "the model's type", model.at("type"));
    TokenTable table = table_of(model.at("vocab"), file["added_tokens"], name);
    read_model(model, name, table);
    for (const Json& step : steps_of(file["normalizer"], "normalizers"))
      table.normalizers.push_back(parse_normalizer(step, name));
    for (const Json& step : steps_of(file["pre_tokenizer"], "pretokenizers")) {
      if (table.byte_level) refuse_setting(name, "the pre-tokenizer after ByteLevel", step.at("type"));
      table.pre_tokenizers.push_back(parse_pre_tokenizer(step, name));
      table.byte_level = step.at("type") == "ByteLevel";
    }
    // Each step is a call within the one before, and may multiply the text's length.
    constexpr std::size_t kMostSteps = 16;
    if (table.normalizers.size() + table.pre_tokenizers.size() > kMostSteps)
      fail("{}: the tokenizer has more than {} steps. {}", name, kMostSteps, kRemedy);
    for (const Json& step : steps_of(file["post_processor"], "processors"))
      read_post_processor(step, name, table);
    for (const Json& step : steps_of(file["decoder"], "decoders")) read_decoder(step, name, table);
    return table;
  } catch (const Json::exception& error) {
    fail("{}: this is no tokenizer: {}. {}", name, error.what(), kRemedy);
  }
}

data::TokenizerFiles read_tokenizer_files(const fs::path& folder) {
  data::TokenizerFiles files;
  std::error_code ignored;
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(folder / name, ignored)) files[name] = read_text(folder / name);
  }
  if (!files.contains(kTokenizerFile)) files[kTokenizerFile] = from_vocabulary_and_merges(folder);
  // `transformers` then takes the settings of generation from the model's.
  if (const fs::path model = folder / "config.json";
      !files.contains(kGenerationConfigFile) && fs::exists(model, ignored)) {
    Json config = parse_object(read_text(model), model.string(), "Download it again.");
    if (!config["eos_token_id"].is_null())
      files[kGenerationConfigFile] = Json{{"eos_token_id", config["eos_token_id"]}}.dump(2) + '\n';
  }
  return files;
}

std::string tokenizer_json(const TokenTable& table) {
  Json model{{"type", "BPE"}, {"vocab", Json::object()}, {"merges", Json::array()}};
  for (std::size_t number = 0; number < table.tokens.size(); ++number)
    model["vocab"][table.tokens[number]] = number;
  for (const auto& [left, right] : table.merges) model["merges"].push_back(fmt::format("{} {}", left, right));
  Json added = Json::array();
  for (const AddedToken& token : table.added) {
    added.push_back({{"id", token.number},
                     {"content", table.tokens[token.number]},
                     {"special", token.is_special},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  const Json bytes{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", true}};
  return Json{{"version", "1.0"},
              {"added_tokens", added},
              {"normalizer", nullptr},
              {"pre_tokenizer", table.byte_level ? bytes : Json()},
              {"post_processor", nullptr},
              {"decoder", table.byte_level ? bytes : Json{{"type", "Fuse"}}},
              {"model", model}}
      .dump();
}

}  // namespace shoal::detail
