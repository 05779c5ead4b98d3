#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "data/text/tokenizer.h"

namespace shoal::detail {

/// Finds added tokens in a text: the leftmost, and of those the longest.
class AddedTokens {
 public:
  void add(const AddedToken& token, std::string text);

  /// Appends each one that it finds to `tokens`, and calls `between` in turn with the parts of `text` around
  /// them, of which none is empty. A special token that overlaps one of the sorted ranges `typed` is not
  /// found.
  void split(std::string_view text, std::span<const ByteRange> typed, std::vector<std::int32_t>& tokens,
             FunctionRef<void(std::string_view)> between) const;

 private:
  struct Entry {
    AddedToken token;
    std::string text;
  };

  /// By first byte, the longest first.
  std::array<std::vector<Entry>, 256> entries_;
};

}  // namespace shoal::detail
