#include "data/text/vocabulary.h"

#include <algorithm>
#include <iterator>

#include <utf8.h>

#include "data/text/text_file.h"
#include "data/text/tokenizer_json.h"
#include "io/json.h"

namespace shoal::data {
namespace {

using detail::fail;
using detail::TokenTable;
using detail::VocabularyContent;
using Json = nlohmann::json;

/// An empty object if there is no such file.
Json settings_in(const TokenizerFiles& files, const char* file, std::string_view name) {
  return files.contains(file)
             ? detail::parse_object(files.at(file), fmt::format("{}: {}", name, file), "Download it again.")
             : Json::object();
}

/// Empty if `entry` names no token.
std::string text_of_token(const Json& entry) {
  if (entry.is_object() && entry.contains("content")) return text_of_token(entry["content"]);
  return entry.is_string() ? entry.get<std::string>() : "";
}

std::optional<std::int32_t> added_number(const TokenTable& table, std::string_view text) {
  for (const detail::AddedToken& token : table.added) {
    if (table.tokens[token.number] == text) return token.number;
  }
  return std::nullopt;
}

/// Nothing if the files have none. A list holds templates by name.
std::optional<std::string> template_in(const TokenizerFiles& files, Json config) {
  if (files.contains(detail::kChatTemplateFile)) return files.at(detail::kChatTemplateFile);
  Json& given = config["chat_template"];
  if (given.is_null()) return std::nullopt;
  if (!given.is_array()) return text_of_token(given);
  for (Json& entry : given) {
    if (entry.is_object() && entry["name"] == "default") return text_of_token(entry["template"]);
  }
  return "";
}

/// Reads what the files beside tokenizer.json say.
void read_markup(VocabularyContent& content, std::string_view name) {
  const TokenTable& table = content.tokenizer->table();
  Json config = settings_in(content.files, detail::kSpecialTokensFile, name);
  config.update(settings_in(content.files, detail::kTokenizerConfigFile, name));
  Json listed = settings_in(content.files, detail::kGenerationConfigFile, name)["eos_token_id"];
  // `transformers` writes GPT-2's own number for any smaller vocabulary too.
  for (const Json& number : listed) {
    if (number.is_number_unsigned() && number < table.tokens.size()) content.end_tokens.push_back(number);
  }
  content.end_of_text = added_number(table, text_of_token(config["eos_token"]));
  if (!content.end_of_text) content.end_of_text = added_number(table, detail::kEndOfText);
  if (!content.end_of_text && !content.end_tokens.empty() && !content.characters)
    content.end_of_text = content.end_tokens.front();
  const auto stop_at = [&](std::optional<std::int32_t> token) {
    if (token && std::ranges::count(content.end_tokens, *token) == 0) content.end_tokens.push_back(*token);
  };
  stop_at(content.end_of_text);

  const std::optional<std::string> source = template_in(content.files, config);
  content.has_own_template = source.has_value();
  content.why_no_chat =
      "the model has no chat template. Use one that was trained on chats, or train it on some.";
  if (!source) return;
  try {
    const detail::ChatTemplate chat =
        detail::ChatTemplate::recognise(*source, text_of_token(config["bos_token"]),
                                        content.end_of_text ? table.tokens[*content.end_of_text] : "");
    if (!added_number(table, chat.end_of_turn))
      fail("the chat template ends a turn with \"{}\", which is no token. Use the files of one model.",
           chat.end_of_turn);
    stop_at(added_number(table, chat.end_of_turn));
    content.chat = chat;
  } catch (const InvalidArgument& error) {
    content.why_no_chat = error.what();
  }
}

std::shared_ptr<const VocabularyContent> content_of(TokenTable table, TokenizerFiles files,
                                                    std::string_view name) {
  VocabularyContent content{nullptr, std::move(files), characters_of(table)};
  content.tokenizer = content.characters ? character_tokenizer(std::move(table))
                                         : byte_pair_tokenizer(std::move(table), name);
  read_markup(content, name);
  return std::make_shared<const VocabularyContent>(std::move(content));
}

std::shared_ptr<const VocabularyContent> content_of_characters(std::string_view text, bool has_end) {
  const TokenTable table = detail::table_of_characters(text, has_end);
  return content_of(table, {{detail::kTokenizerFile, tokenizer_json(table)}}, "the vocabulary");
}

}  // namespace

Vocabulary::Vocabulary(std::string_view text) : content_(content_of_characters(text, /*has_end=*/false)) {}

Vocabulary Vocabulary::from_files(TokenizerFiles files, std::string_view name) {
  // An export writes each under its name.
  for (const auto& [file, text] : files) {
    if (std::ranges::count(detail::kTokenizerFiles, file) == 0)
      fail("{}: \"{}\" is no file of a tokenizer. Leave it out.", name, file);
  }
  TokenTable table = detail::parse_tokenizer(files[detail::kTokenizerFile], name);
  return Vocabulary(content_of(std::move(table), std::move(files), name));
}

Vocabulary Vocabulary::from_json(std::string_view json, std::string_view name) {
  return from_files({{detail::kTokenizerFile, std::string(json)}}, name);
}

Vocabulary Vocabulary::read(const std::filesystem::path& folder) {
  return from_files(detail::read_tokenizer_files(folder), (folder / detail::kTokenizerFile).string());
}

std::int64_t Vocabulary::size() const { return std::ssize(content_->tokenizer->table().tokens); }
std::string Vocabulary::characters() const { return content_->characters.value_or(""); }
const TokenizerFiles& Vocabulary::files() const { return content_->files; }
std::string Vocabulary::to_json() const { return files().at(detail::kTokenizerFile); }
std::optional<std::int32_t> Vocabulary::end_of_text() const { return content_->end_of_text; }
const std::vector<std::int32_t>& Vocabulary::end_tokens() const { return content_->end_tokens; }

Vocabulary Vocabulary::with_end_of_text() const {
  if (end_of_text()) return *this;
  if (!content_->characters)
    fail("the tokenizer has no token that ends a text. Name one as eos_token in its tokenizer_config.json.");
  return Vocabulary(content_of_characters(characters(), /*has_end=*/true));
}

Vocabulary Vocabulary::with_chat_template() const {
  if (content_->has_own_template) return *this;
  const Vocabulary ended = with_end_of_text();
  const TokenTable& table = ended.content_->tokenizer->table();
  TokenizerFiles more = ended.files();
  more[detail::kChatTemplateFile] =
      detail::chatml_source(table.before_text.empty() ? "" : table.tokens[table.before_text.front()],
                            table.tokens[ended.end_of_text().value()]);
  return from_files(std::move(more), "the vocabulary");
}

std::vector<std::int32_t> Vocabulary::encode(std::string_view text, std::string_view name) const {
  detail::check_utf8(text, name);
  const TokenTable& table = content_->tokenizer->table();
  std::vector<std::int32_t> tokens = content_->tokenizer->encode({text, name});
  tokens.insert(tokens.begin(), table.before_text.begin(), table.before_text.end());
  tokens.insert(tokens.end(), table.after_text.begin(), table.after_text.end());
  return tokens;
}

ChatTokens Vocabulary::encode_chat(const std::vector<Message>& messages, bool asks_for_answer,
                                   std::string_view name) const {
  if (!content_->chat) fail("{}: {}", name, content_->why_no_chat);
  for (const Message& message : messages) detail::check_utf8(message.content, name);
  const detail::RenderedChat chat = content_->chat->render(messages, asks_for_answer, name);
  const auto encode_to = [&](std::size_t end) {
    return content_->tokenizer->encode(
        {.text = std::string_view(chat.text).substr(0, end), .name = name, .typed = chat.typed});
  };
  ChatTokens encoded{encode_to(chat.text.size()), {}};
  encoded.is_answer.resize(encoded.tokens.size());
  if (asks_for_answer) return encoded;
  // A token may span the start of an answer, and then belongs to it.
  const auto tokens_before = [&](std::size_t offset) {
    const std::vector<std::int32_t> start = encode_to(offset);
    return std::ranges::mismatch(start, encoded.tokens).in1 - start.begin();
  };
  for (const detail::ByteRange answer : chat.answers) {
    std::fill(encoded.is_answer.begin() + tokens_before(answer.begin),
              encoded.is_answer.begin() + tokens_before(answer.end), true);
  }
  return encoded;
}

std::string Vocabulary::decode(std::span<const std::int32_t> tokens, bool continues_text) const {
  std::string bytes;
  for (const std::int32_t token : tokens) {
    if (token < 0 || token >= size()) fail("decode: there is no token {}. Use 0 to {}.", token, size() - 1);
    bytes += content_->tokenizer->bytes_of(token);
  }
  if (!continues_text && content_->tokenizer->table().strips_first_space && bytes.starts_with(' '))
    bytes.erase(0, 1);
  // Some versions of utf8cpp throw if the text ends within a character.
  bytes.push_back(' ');
  std::string text;
  utf8::replace_invalid(bytes.begin(), bytes.end(), std::back_inserter(text));
  text.pop_back();
  return text;
}

}  // namespace shoal::data
