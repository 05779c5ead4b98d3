// GPT-2's tokenizer (Radford and others, 2019): a text is cut into words, and each word's bytes are joined
// pair by pair, in the order of a list of merges.

#include <algorithm>
#include <array>
#include <iterator>
#include <queue>
#include <unordered_map>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8.h>

#include "base/fail.h"
#include "data/text/tokenizer.h"

namespace shoal::detail {
namespace {

using Tokens = std::vector<std::int32_t>;

constexpr std::size_t kBytes = 256;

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

/// Finds English contractions, and runs of letters, of digits or of other signs with the space before them.
class WordFinder {
 public:
  WordFinder() {
    constexpr std::string_view kPattern =
        R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(kPattern.data()), kPattern.size(),
                              PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr));
    if (!code_)
      fail<Error>("this PCRE2 lacks Unicode's properties (error {}). Install version 10.40 or later.", error);
  }

  template <class Visit>
  void for_each(std::string_view text, const Visit& visit) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    for (std::size_t begin = 0; begin < text.size();) {
      const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                     begin, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
      if (result < 0)
        fail<Error>("cannot cut the text into words at byte {}: PCRE2's error {}.", begin, result);
      const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
      visit(text.substr(begin, end - begin));
      begin = end;
    }
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
};

class BytePairs final : public Tokenizer {
 public:
  BytePairs(TokenTable given, std::string_view name) : Tokenizer(std::move(given)) {
    std::unordered_map<std::string_view, std::int32_t> numbers;
    for (const std::string& token : table().tokens)
      numbers.emplace(token, static_cast<std::int32_t>(numbers.size()));
    const auto number = [&](const std::string& token) {
      const auto found = numbers.find(token);
      if (found == numbers.end() || numbers.size() != table().tokens.size())
        fail("{}: the token \"{}\" is missing, or another is there twice. Download the tokenizer again.",
             name, token);
      return found->second;
    };
    std::unordered_map<char32_t, char> bytes;
    for (const char32_t character : byte_characters()) {
      std::string token;
      utf8::unchecked::append(character, std::back_inserter(token));
      of_byte_[bytes.size()] = number(token);
      bytes.emplace(character, static_cast<char>(bytes.size()));
    }
    for (const auto& [left, right] : table().merges)
      merges_.emplace(key_of(number(left), number(right)), Merge{merges_.size(), number(left + right)});
    for (const std::string& token : table().tokens) {
      std::string& raw = bytes_.emplace_back();
      for (auto next = token.begin(); next != token.end();) {
        const auto found = bytes.find(utf8::unchecked::next(next));
        raw.push_back(found != bytes.end() ? found->second : '?');
      }
    }
    for (const std::int32_t token : table().added) bytes_[token] = table().tokens[token];
  }

  [[nodiscard]] const std::string& bytes_of(std::int32_t token) const override { return bytes_[token]; }

  [[nodiscard]] Tokens encode(std::string_view text, std::string_view /*name*/,
                              std::int64_t /*first_line*/) const override {
    Tokens tokens;
    std::unordered_map<std::string_view, Tokens> known;
    const auto add_words = [&](std::string_view words) {
      words_.for_each(words, [&](std::string_view word) {
        Tokens& own = known[word];
        if (own.empty()) own = merged(word);
        tokens.insert(tokens.end(), own.begin(), own.end());
      });
    };
    std::size_t plain = 0;
    for (std::size_t at = 0; at < text.size(); at = std::max(at + 1, plain)) {
      const std::int32_t added = longest_added(text.substr(at));
      if (added < 0) continue;
      add_words(text.substr(plain, at - plain));
      tokens.push_back(added);
      plain = at + bytes_[added].size();
    }
    add_words(text.substr(plain));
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

  /// At the start of `text`, or -1.
  [[nodiscard]] std::int32_t longest_added(std::string_view text) const {
    std::int32_t best = -1;
    for (const std::int32_t token : table().added) {
      if (text.starts_with(bytes_[token]) && (best < 0 || bytes_[token].size() > bytes_[best].size()))
        best = token;
    }
    return best;
  }

  /// With a heap over a linked list, so that a very long word takes no quadratic time.
  [[nodiscard]] Tokens merged(std::string_view word) const {
    constexpr std::int32_t kGone = -1;
    struct Link {
      std::int32_t token;
      std::size_t before, after;
    };
    std::vector<Link> links;
    for (const char byte : word)
      links.push_back({of_byte_[static_cast<unsigned char>(byte)], links.size() - 1, links.size() + 1});
    const auto merge_at = [&](std::size_t left) -> const Merge* {
      if (left >= links.size() || links[left].token == kGone || links[left].after == links.size())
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
      right.token = kGone;
      if (right.after < links.size()) links[right.after].before = left;
      consider(links[left].before);
      consider(left);
    }
    Tokens tokens;
    for (std::size_t at = 0; at < links.size(); at = links[at].after) tokens.push_back(links[at].token);
    return tokens;
  }

  WordFinder words_;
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
