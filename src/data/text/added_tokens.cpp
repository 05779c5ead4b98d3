#include "data/text/added_tokens.h"

#include <algorithm>

#include <utf8.h>
#include <utf8proc.h>

#include "data/text/text_file.h"

namespace shoal::detail {
namespace {

/// What `\w` matches.
bool is_word_character(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC;
}

bool is_within_word(std::string_view text, ByteRange range) {
  auto before = text.begin() + range.begin;
  return (range.begin > 0 && is_word_character(utf8::unchecked::prior(before))) ||
         (range.end < text.size() && is_word_character(utf8::unchecked::peek_next(text.begin() + range.end)));
}

bool overlaps_any(std::span<const ByteRange> sorted, ByteRange range) {
  const auto next = std::ranges::upper_bound(sorted, range.begin, {}, &ByteRange::end);
  return next != sorted.end() && next->begin < range.end;
}

}  // namespace

void AddedTokens::add(const AddedToken& token, std::string text) {
  if (text.empty()) return;
  std::vector<Entry>& alike = entries_[static_cast<unsigned char>(text.front())];
  const auto shorter =
      std::ranges::find_if(alike, [&](const Entry& entry) { return entry.text.size() < text.size(); });
  alike.insert(shorter, {token, std::move(text)});
}

void AddedTokens::split(std::string_view text, std::span<const ByteRange> typed,
                        std::vector<std::int32_t>& tokens,
                        FunctionRef<void(std::string_view)> between) const {
  std::size_t plain = 0;
  for (std::size_t at = 0; at < text.size(); at = std::max(at + 1, plain)) {
    const std::vector<Entry>& alike = entries_[static_cast<unsigned char>(text[at])];
    const auto found = std::ranges::find_if(alike, [&](const Entry& entry) {
      const ByteRange range{at, at + entry.text.size()};
      return text.substr(at).starts_with(entry.text) &&
             !(entry.token.is_special && overlaps_any(typed, range)) &&
             !(entry.token.is_single_word && is_within_word(text, range));
    });
    if (found == alike.end()) continue;
    const std::string_view before = text.substr(plain, at - plain);
    if (const std::string_view kept = found->token.strips_left ? trim_back(before) : before; !kept.empty())
      between(kept);
    tokens.push_back(found->token.number);
    plain = at + found->text.size();
    if (found->token.strips_right) plain = text.size() - trim_front(text.substr(plain)).size();
  }
  if (plain < text.size()) between(text.substr(plain));
}

}  // namespace shoal::detail
