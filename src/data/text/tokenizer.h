#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/text/text_steps.h"

namespace shoal::detail {

/// A token that is found in a text before that is cut into words.
struct AddedToken {
  std::int32_t number = 0;
  /// Whether it is markup, and no part of anyone's words.
  bool is_special = true;
  /// Whether it is looked for after the normalizer has run.
  bool is_normalized = false;
  /// Whether it takes in the white space before it, and after it.
  bool strips_left = false, strips_right = false;
  /// Whether it is passed over within a word.
  bool is_single_word = false;
};

/// What a tokenizer.json says.
struct TokenTable {
  /// By number. With `byte_level`, a character stands for a byte, except in the added tokens.
  std::vector<std::string> tokens;
  bool byte_level = false;
  /// The pairs that are joined, the most eagerly first.
  std::vector<std::pair<std::string, std::string>> merges{};
  /// Sorted by number.
  std::vector<AddedToken> added{};
  std::vector<Normalizer> normalizers{};
  std::vector<PreTokenizer> pre_tokenizers{};
  /// A word that is a token is taken whole, whatever the merges would make of it.
  bool ignores_merges = false;
  /// A character without a token becomes those of its bytes, such as "<0xE2>", or else `unknown`.
  bool falls_back_to_bytes = false;
  std::string unknown{};
  bool fuses_unknown = false;
  /// What the post-processor puts around a text.
  std::vector<std::int32_t> before_text{}, after_text{};
  /// What stands for a space in the tokens, and whether decoding drops the one that starts a text.
  std::string space{};
  bool strips_first_space = false;
};

/// The bytes from `begin` to before `end`.
struct ByteRange {
  std::size_t begin = 0, end = 0;
};

struct Passage {
  /// Valid UTF-8.
  std::string_view text;
  /// These two are for errors.
  std::string_view name;
  std::int64_t first_line = 1;
  /// Whether it goes on with a text whose start was encoded before.
  bool continues = false;
  /// Set for a chat: the sorted parts that people typed, in which no special token is found.
  std::optional<std::span<const ByteRange>> typed{};
};

/// Behind a Vocabulary. It is immutable.
class Tokenizer {
 public:
  explicit Tokenizer(TokenTable table) : table_(std::move(table)) {}
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  [[nodiscard]] const TokenTable& table() const { return table_; }
  /// Without the post-processor's tokens.
  [[nodiscard]] virtual std::vector<std::int32_t> encode(const Passage& passage) const = 0;
  [[nodiscard]] virtual const std::string& bytes_of(std::int32_t token) const = 0;

 private:
  TokenTable table_;
};

/// Throws, with `name`, unless the table has a token for the parts and the result of every merge.
std::shared_ptr<const Tokenizer> byte_pair_tokenizer(TokenTable table, std::string_view name);

/// The distinct characters of `text` by code point, and after them "<|endoftext|>" if `has_end`.
TokenTable table_of_characters(std::string_view text, bool has_end);
/// The characters of such a table. Nothing for any other.
std::optional<std::string> characters_of(const TokenTable& table);
std::shared_ptr<const Tokenizer> character_tokenizer(TokenTable table);

/// Throws for a character at `offset` that has no token.
[[noreturn]] void refuse_character(const Passage& passage, std::size_t offset, char32_t character,
                                   std::size_t known);

}  // namespace shoal::detail
