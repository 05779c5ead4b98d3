#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shoal::detail {

/// What a tokenizer.json says.
struct TokenTable {
  /// By number. With `byte_level`, a character stands for a byte, except in the added tokens.
  std::vector<std::string> tokens;
  bool byte_level = false;
  /// The pairs that are joined, the most eagerly first.
  std::vector<std::pair<std::string, std::string>> merges{};
  /// Those that are found in a text before anything else is done to it.
  std::vector<std::int32_t> added{};
};

/// Behind a Vocabulary. It is immutable.
class Tokenizer {
 public:
  explicit Tokenizer(TokenTable table) : table_(std::move(table)) {}
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  [[nodiscard]] const TokenTable& table() const { return table_; }
  /// `text` is valid UTF-8. `name` and `first_line` are for errors.
  [[nodiscard]] virtual std::vector<std::int32_t> encode(std::string_view text, std::string_view name,
                                                         std::int64_t first_line) const = 0;
  [[nodiscard]] virtual const std::string& bytes_of(std::int32_t token) const = 0;

 private:
  TokenTable table_;
};

/// Throws, with `name`, unless the table has a token for every byte and for the result of every merge.
std::shared_ptr<const Tokenizer> byte_pair_tokenizer(TokenTable table, std::string_view name);

}  // namespace shoal::detail
