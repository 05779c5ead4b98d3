// Byte-pair encoding (Sennrich and others, 2016): a text is cut into words, and each word's bytes or
// characters are joined pair by pair, in the order of a list of merges.

#include <algorithm>
#include <array>
#include <queue>
#include <unordered_map>

#include <utf8.h>

#include "base/fail.h"
#include "data/text/added_tokens.h"
#include "data/text/text_file.h"

namespace shoal::detail {
namespace {

using Tokens = std::vector<std::int32_t>;

constexpr std::size_t kBytes = 256;
constexpr std::int32_t kNoToken = -1;

/// The character that stands for each byte in a token: itself if it is visible in Latin-1, or one past those.
std::array<char32_t, kBytes> byte_characters() {
  std::array<char32_t, kBytes> characters{};
  char32_t spare = kBytes;
  for (char32_t byte = 0; byte < kBytes; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte >= U'¡' && byte != U'\u00AD');
    characters[byte] = visible ? byte : spare++;
  }
  return characters;
}

class BytePairs final : public Tokenizer {
 public:
  BytePairs(TokenTable given, std::string_view name) : Tokenizer(std::move(given)) {
    for (const std::string& token : table().tokens) {
      if (!numbers_.emplace(token, static_cast<std::int32_t>(numbers_.size())).second)
        fail("{}: the token \"{}\" is there twice. Download the tokenizer again.", name, token);
    }
    const auto number = [&](const std::string& token) {
      if (find(token) == kNoToken)
        fail("{}: the token \"{}\" is missing. Download the tokenizer again.", name, token);
      return find(token);
    };
    for (const auto& [left, right] : table().merges)
      merges_.emplace(key_of(number(left), number(right)), Merge{merges_.size(), number(left + right)});
    if (!table().unknown.empty()) unknown_ = number(table().unknown);
    table().byte_level ? spell_bytes() : spell_characters();
    for (const AddedToken& token : table().added) {
      const std::string& text = table().tokens[token.number];
      const bool is_normalized = token.is_normalized && !table().normalizers.empty();
      bytes_[token.number] =
          with_spaces(is_normalized && !token.is_special ? normalize(text, TextPlace::start) : text);
      if (is_normalized) normalized_.add(token, normalize(text, TextPlace::start));
      if (is_normalized && !token.is_special)
        normalized_in_chats_.add(token, normalize(text, TextPlace::start));
      if (!is_normalized) raw_.add(token, text);
      if (!is_normalized || token.is_special) raw_in_chats_.add(token, text);
    }
  }

  [[nodiscard]] const std::string& bytes_of(std::int32_t token) const override { return bytes_[token]; }

  [[nodiscard]] Tokens encode(const Passage& passage) const override {
    Tokens tokens;
    std::unordered_map<std::string, Tokens> known;
    const auto add_word = [&](std::string_view word, TextPlace /*place*/) {
      const auto [entry, is_new] = known.try_emplace(std::string(word));
      if (is_new) entry->second = tokens_of(word, passage);
      tokens.insert(tokens.end(), entry->second.begin(), entry->second.end());
    };
    const auto add_part = [&](std::string_view part) {
      const TextPlace place = part.data() != passage.text.data() ? TextPlace::after_cut
                              : passage.continues                ? TextPlace::continued
                                                                 : TextPlace::start;
      const std::string normal = normalize(part, place);
      (passage.typed ? normalized_in_chats_ : normalized_)
          .split(normal, {}, tokens, [&](std::string_view rest) {
            cut_into_words(table().pre_tokenizers, rest,
                           rest.data() == normal.data() ? place : TextPlace::after_cut, add_word);
          });
    };
    (passage.typed ? raw_in_chats_ : raw_)
        .split(passage.text, passage.typed.value_or(std::span<const ByteRange>()), tokens, add_part);
    return tokens;
  }

 private:
  struct Merge {
    std::size_t rank;
    std::int32_t result;
  };

  static std::uint64_t key_of(std::int32_t left, std::int32_t right) {
    return static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint32_t>(right);
  }

  [[nodiscard]] std::int32_t find(std::string_view token) const {
    const auto found = numbers_.find(token);
    return found == numbers_.end() ? kNoToken : found->second;
  }

  void spell_bytes() {
    std::unordered_map<char32_t, char> bytes;
    for (const char32_t character : byte_characters()) {
      bytes.emplace(character, static_cast<char>(bytes.size()));
    }
    for (const std::string& token : table().tokens) {
      std::string& raw = bytes_.emplace_back();
      for (auto next = token.begin(); next != token.end();) {
        const auto found = bytes.find(utf8::unchecked::next(next));
        raw.push_back(found != bytes.end() ? found->second : '?');
      }
    }
  }

  [[nodiscard]] std::string with_spaces(std::string token) const {
    const std::string& space = table().space;
    for (std::size_t at = 0; !space.empty() && (at = token.find(space, at)) != std::string::npos; ++at)
      token.replace(at, space.size(), " ");
    return token;
  }

  void spell_characters() {
    for (const std::string& token : table().tokens) bytes_.push_back(with_spaces(token));
    for (std::size_t byte = 0; byte < kBytes; ++byte) {
      of_byte_[byte] = table().falls_back_to_bytes ? find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
      if (of_byte_[byte] != kNoToken) bytes_[of_byte_[byte]] = {static_cast<char>(byte)};
    }
  }

  [[nodiscard]] std::string normalize(std::string_view text, TextPlace place) const {
    std::string normal(text);
    for (const Normalizer& step : table().normalizers) normal = step(normal, place);
    return normal;
  }

  static void cut_into_words(std::span<const PreTokenizer> steps, std::string_view text, TextPlace place,
                             TakeWord take) {
    if (steps.empty()) return take(text, place);
    steps.front()(text, place, [&](std::string_view part, TextPlace own) {
      cut_into_words(steps.subspan(1), part, own, take);
    });
  }

  [[nodiscard]] Tokens tokens_of(std::string_view word, const Passage& passage) const {
    static const std::array<char32_t, kBytes> kCharacters = byte_characters();
    std::string spelling(table().byte_level ? "" : word);
    for (std::size_t at = 0; table().byte_level && at < word.size(); ++at)
      spelling += as_utf8(kCharacters[static_cast<unsigned char>(word[at])]);
    if (table().ignores_merges && find(spelling) != kNoToken) return {find(spelling)};

    Tokens symbols;
    const auto token_of_byte = [&](char byte) { return of_byte_[static_cast<unsigned char>(byte)]; };
    for (auto next = spelling.cbegin(); next != spelling.cend();) {
      const auto start = next;
      const char32_t character = utf8::unchecked::next(next);
      const std::string_view text(start, next);
      if (find(text) != kNoToken) {
        symbols.push_back(find(text));
      } else if (!table().byte_level && std::ranges::count(text, kNoToken, token_of_byte) == 0) {
        std::ranges::transform(text, std::back_inserter(symbols), token_of_byte);
      } else if (unknown_ != kNoToken) {
        if (!table().fuses_unknown || symbols.empty() || symbols.back() != unknown_)
          symbols.push_back(unknown_);
      } else if (!table().byte_level) {
        refuse_character(passage, passage.text.find(text), character, numbers_.size());
      }
      // A tokenizer of bytes may lack some control characters, which its model has then never been shown.
    }
    return merged(symbols);
  }

  /// With a heap over a linked list, so that a very long word takes no quadratic time.
  [[nodiscard]] Tokens merged(const Tokens& symbols) const {
    struct Link {
      std::int32_t token;
      std::size_t before, after;
    };
    std::vector<Link> links;
    for (const std::int32_t symbol : symbols) links.push_back({symbol, links.size() - 1, links.size() + 1});
    const auto merge_at = [&](std::size_t left) -> const Merge* {
      if (left >= links.size() || links[left].token == kNoToken || links[left].after == links.size())
        return nullptr;
      const auto found = merges_.find(key_of(links[left].token, links[links[left].after].token));
      return found == merges_.end() ? nullptr : &found->second;
    };
    // By rank, then from the left.
    using Candidate = std::pair<std::size_t, std::size_t>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto consider = [&](std::size_t left) {
      if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
    };
    for (std::size_t left = 0; left < links.size(); ++left) consider(left);
    while (!candidates.empty()) {
      const auto [rank, left] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(left);
      if (merge == nullptr || merge->rank != rank) continue;
      Link& right = links[links[left].after];
      links[left] = {merge->result, links[left].before, right.after};
      right.token = kNoToken;
      if (right.after < links.size()) links[right.after].before = left;
      consider(links[left].before);
      consider(left);
    }
    Tokens tokens;
    for (std::size_t at = 0; at < links.size(); at = links[at].after) tokens.push_back(links[at].token);
    return tokens;
  }

  /// Its keys lie in the table.
  std::unordered_map<std::string_view, std::int32_t> numbers_;
  /// Those that are looked for before and after the normalizer. In a chat, what was typed is known only
  /// before.
  AddedTokens raw_, normalized_, raw_in_chats_, normalized_in_chats_;
  std::int32_t unknown_ = kNoToken;
  /// The tokens to fall back on.
  std::array<std::int32_t, kBytes> of_byte_{};
  std::unordered_map<std::uint64_t, Merge> merges_;
  /// By token.
  std::vector<std::string> bytes_;
};

}  // namespace

std::shared_ptr<const Tokenizer> byte_pair_tokenizer(TokenTable table, std::string_view name) {
  return std::make_shared<BytePairs>(std::move(table), name);
}

}  // namespace shoal::detail
