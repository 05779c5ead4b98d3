// The tokenizer with one token for each character.

#include <algorithm>

#include <utf8.h>

#include "base/fail.h"
#include "data/text/added_tokens.h"
#include "data/text/text_file.h"
#include "data/text/tokenizer_json.h"

namespace shoal::detail {
namespace {

constexpr char32_t kCodePointLimit = 0x110000;

/// Without those that were added.
std::span<const std::string> characters_in(const TokenTable& table) {
  return std::span(table.tokens)
      .first(table.tokens.size() - std::min(table.added.size(), table.tokens.size()));
}

class Characters final : public Tokenizer {
 public:
  explicit Characters(TokenTable given) : Tokenizer(std::move(given)) {
    std::int32_t number = 0;
    for (const std::string& token : characters_in(table())) {
      by_code_point_.resize(utf8::unchecked::peek_next(token.begin()) + 1, -1);
      by_code_point_.back() = number++;
    }
    for (const AddedToken& token : table().added) markup_.add(token, table().tokens[token.number]);
  }

  [[nodiscard]] const std::string& bytes_of(std::int32_t token) const override {
    return table().tokens[token];
  }

  [[nodiscard]] std::vector<std::int32_t> encode(const Passage& passage) const override {
    std::vector<std::int32_t> tokens;
    const auto add_characters = [&](std::string_view text) {
      for (auto next = text.begin(); next != text.end();) {
        const auto offset = static_cast<std::size_t>(next - passage.text.begin());
        const char32_t character = utf8::unchecked::next(next);
        if (character >= by_code_point_.size() || by_code_point_[character] < 0)
          refuse_character(passage, offset, character, characters_in(table()).size());
        tokens.push_back(by_code_point_[character]);
      }
    };
    // Only a chat's template writes the token that ends a text.
    passage.typed ? markup_.split(passage.text, *passage.typed, tokens, add_characters)
                  : add_characters(passage.text);
    return tokens;
  }

 private:
  std::vector<std::int32_t> by_code_point_;
  AddedTokens markup_;
};

}  // namespace

TokenTable table_of_characters(std::string_view text, bool has_end) {
  check_utf8(text, "vocabulary");
  std::vector<bool> seen(kCodePointLimit);
  for (auto next = text.begin(); next != text.end();) seen[utf8::unchecked::next(next)] = true;
  TokenTable table;
  for (char32_t character = 0; character < kCodePointLimit; ++character) {
    if (seen[character]) table.tokens.push_back(as_utf8(character));
  }
  if (has_end) {
    table.added.push_back({static_cast<std::int32_t>(table.tokens.size())});
    table.tokens.emplace_back(kEndOfText);
  }
  return table;
}

std::optional<std::string> characters_of(const TokenTable& table) {
  if (table.byte_level || !table.merges.empty() || !table.normalizers.empty() ||
      !table.pre_tokenizers.empty())
    return std::nullopt;
  std::string text;
  for (const std::string& token : characters_in(table)) text += token;
  const TokenTable expected = table_of_characters(text, !table.added.empty());
  const bool is_same =
      expected.tokens == table.tokens &&
      std::ranges::equal(expected.added, table.added, {}, &AddedToken::number, &AddedToken::number);
  return is_same ? std::optional(text) : std::nullopt;
}

std::shared_ptr<const Tokenizer> character_tokenizer(TokenTable table) {
  return std::make_shared<Characters>(std::move(table));
}

void refuse_character(const Passage& passage, std::size_t offset, char32_t character, std::size_t known) {
  fail(
      "{}:{}: the character \"{}\" (U+{:04X}) is not among the {} that the model knows. Replace it, or train "
      "a "
      "new model on text that has it.",
      passage.name, passage.first_line - 1 + line_at(passage.text, offset),
      as_utf8(character < ' ' ? U'\uFFFD' : character), static_cast<std::uint32_t>(character), known);
}

}  // namespace shoal::detail
