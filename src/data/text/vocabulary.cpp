#include <algorithm>
#include <iterator>

#include <utf8.h>

#include "base/fail.h"
#include "data/text/text_file.h"
#include "data/text/tokenizer_json.h"

namespace shoal::data {
namespace {

using detail::fail;
using detail::TokenTable;

constexpr char32_t kCodePointLimit = 0x110000;

/// Calls `function(code point, byte offset)` for each character of valid UTF-8.
template <class Function>
void for_each_character(std::string_view text, const Function& function) {
  for (auto next = text.begin(); next != text.end();) {
    const auto offset = static_cast<std::size_t>(next - text.begin());
    function(static_cast<char32_t>(utf8::unchecked::next(next)), offset);
  }
}

std::string as_utf8(char32_t code_point) {
  std::string text;
  utf8::unchecked::append(code_point, std::back_inserter(text));
  return text;
}

TokenTable distinct_characters(std::string_view text) {
  detail::check_utf8(text, "vocabulary");
  std::vector<bool> seen(kCodePointLimit);
  for_each_character(text, [&](char32_t code_point, std::size_t /*offset*/) { seen[code_point] = true; });
  TokenTable table;
  for (char32_t code_point = 0; code_point < kCodePointLimit; ++code_point) {
    if (seen[code_point]) table.tokens.push_back(as_utf8(code_point));
  }
  return table;
}

TokenTable ending_in_end_of_text(TokenTable table) {
  table.added.push_back(static_cast<std::int32_t>(table.tokens.size()));
  table.tokens.emplace_back(detail::kEndOfText);
  return table;
}

/// Without those that were added.
std::span<const std::string> characters_in(const TokenTable& table) {
  return std::span(table.tokens)
      .first(table.tokens.size() - std::min(table.added.size(), table.tokens.size()));
}

class Characters final : public detail::Tokenizer {
 public:
  explicit Characters(TokenTable given) : Tokenizer(std::move(given)) {
    std::int32_t number = 0;
    for (const std::string& token : characters_in(table())) {
      by_code_point_.resize(utf8::unchecked::peek_next(token.begin()) + 1, -1);
      by_code_point_.back() = number++;
    }
  }

  [[nodiscard]] const std::string& bytes_of(std::int32_t token) const override {
    return table().tokens[token];
  }

  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text, std::string_view name,
                                                 std::int64_t first_line) const override {
    std::vector<std::int32_t> tokens;
    tokens.reserve(static_cast<std::size_t>(utf8::unchecked::distance(text.begin(), text.end())));
    for_each_character(text, [&](char32_t code_point, std::size_t offset) {
      if (code_point >= by_code_point_.size() || by_code_point_[code_point] < 0) {
        fail(
            "{}:{}: the character \"{}\" (U+{:04X}) is not among the {} that the model knows. Replace it, or "
            "train a new model on text that has it.",
            name, first_line - 1 + detail::line_at(text, offset),
            as_utf8(code_point < ' ' ? U'\uFFFD' : code_point), static_cast<std::uint32_t>(code_point),
            characters_in(table()).size());
      }
      tokens.push_back(by_code_point_[code_point]);
    });
    return tokens;
  }

 private:
  std::vector<std::int32_t> by_code_point_;
};

std::string all_of(std::span<const std::string> tokens) {
  std::string text;
  for (const std::string& token : tokens) text += token;
  return text;
}

std::shared_ptr<const detail::Tokenizer> tokenizer_for(TokenTable table, std::string_view name) {
  if (table.byte_level) return byte_pair_tokenizer(std::move(table), name);
  TokenTable expected = distinct_characters(all_of(characters_in(table)));
  if (!table.added.empty()) expected = ending_in_end_of_text(std::move(expected));
  if (expected.tokens != table.tokens || expected.added != table.added)
    fail(
        "{}: this is neither GPT-2's kind of tokenizer nor one of single characters. Use a model with one of "
        "those.",
        name);
  return std::make_shared<Characters>(std::move(expected));
}

}  // namespace

Vocabulary::Vocabulary(std::string_view text)
    : tokenizer_(std::make_shared<Characters>(distinct_characters(text))) {}

Vocabulary Vocabulary::from_json(std::string_view json, std::string_view name) {
  return Vocabulary(tokenizer_for(detail::parse_tokenizer(json, name), name));
}

Vocabulary Vocabulary::read(const std::filesystem::path& folder) {
  return Vocabulary(tokenizer_for(detail::read_tokenizer(folder), folder.string()));
}

std::int64_t Vocabulary::size() const { return std::ssize(tokenizer_->table().tokens); }

std::string Vocabulary::characters() const {
  return tokenizer_->table().byte_level ? "" : all_of(characters_in(tokenizer_->table()));
}

std::string Vocabulary::to_json() const { return detail::tokenizer_json(tokenizer_->table()); }

std::optional<std::int32_t> Vocabulary::end_of_text() const {
  for (const std::int32_t token : tokenizer_->table().added) {
    if (tokenizer_->bytes_of(token) == detail::kEndOfText) return token;
  }
  return std::nullopt;
}

Vocabulary Vocabulary::with_end_of_text() const {
  if (end_of_text()) return *this;
  return Vocabulary(tokenizer_for(ending_in_end_of_text(tokenizer_->table()), "the vocabulary"));
}

std::vector<std::int32_t> Vocabulary::encode(std::string_view text, std::string_view name,
                                             std::int64_t first_line) const {
  detail::check_utf8(text, name);
  return tokenizer_->encode(text, name, first_line);
}

std::string Vocabulary::decode(std::span<const std::int32_t> tokens) const {
  std::string bytes;
  for (const std::int32_t token : tokens) {
    if (token < 0 || token >= size()) fail("decode: there is no token {}. Use 0 to {}.", token, size() - 1);
    bytes += tokenizer_->bytes_of(token);
  }
  // Some versions of utf8cpp throw if the text ends within a character.
  bytes.push_back(' ');
  std::string text;
  utf8::replace_invalid(bytes.begin(), bytes.end(), std::back_inserter(text));
  text.pop_back();
  return text;
}

}  // namespace shoal::data
