#include "data/text/text_steps.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <utility>

#include <nlohmann/json.hpp>
#include <utf8.h>
#include <utf8proc.h>

#include "base/fail.h"
#include "data/text/pattern.h"
#include "data/text/text_file.h"

namespace shoal::detail {
namespace {

using Json = nlohmann::json;

/// GPT-2's words: English contractions, and runs of letters, of digits or of other signs with the space
/// before them.
constexpr std::string_view kWordsOfGpt2 =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

Pattern pattern_of(const Json& step, std::string_view name) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("String") ? Pattern::literal(pattern.at("String").get<std::string>(), name)
                                    : Pattern(pattern.at("Regex").get<std::string>(), name);
}

std::string replaced(std::string_view text, const Pattern& pattern, std::string_view replacement) {
  std::string changed;
  pattern.cut(text, [&](std::string_view part, bool is_match) { changed += is_match ? replacement : part; });
  return changed;
}

std::string in_normal_form(std::string_view text, int options) {
  utf8proc_uint8_t* bytes = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &bytes,
                   static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(bytes, std::free);
  if (size < 0) throw std::bad_alloc();
  return {reinterpret_cast<const char*>(bytes), static_cast<std::size_t>(size)};
}

std::string in_lower_case(std::string_view text, TextPlace /*place*/) {
  std::string lower;
  for (auto next = text.begin(); next != text.end();) {
    const char32_t character = utf8::unchecked::next(next);
    // The one letter whose lower case is two.
    lower +=
        character == U'İ' ? "i\u0307" : as_utf8(utf8proc_tolower(static_cast<utf8proc_int32_t>(character)));
  }
  return lower;
}

/// What becomes of a pattern's matches.
enum class Behavior : std::uint8_t { removed, isolated, merged_with_previous, merged_with_next, contiguous };

PreTokenizer splitting(Pattern pattern, Behavior behavior, bool inverts = false) {
  return [pattern = std::move(pattern), behavior, inverts](std::string_view text, TextPlace place,
                                                           TakeWord take) {
    std::string_view word;
    bool was_match = false;
    const auto flush = [&] {
      if (!word.empty()) take(word, word.data() == text.data() ? place : TextPlace::after_cut);
    };
    pattern.cut(text, [&](std::string_view part, bool is_found) {
      const bool is_match = is_found != inverts;
      const bool joins = behavior == Behavior::merged_with_previous ? is_match && !was_match
                         : behavior == Behavior::merged_with_next
                             ? !is_match && was_match
                             : behavior == Behavior::contiguous && is_match == was_match;
      was_match = is_match;
      if (joins && !word.empty()) {
        word = {word.begin(), part.end()};
      } else {
        flush();
        word = is_match && behavior == Behavior::removed ? std::string_view() : part;
      }
    });
    flush();
  };
}

void keep_whole(std::string_view text, TextPlace place, TakeWord take) { take(text, place); }

std::string prepend_scheme(const Json& metaspace) {
  return metaspace.value("prepend_scheme", metaspace.value("add_prefix_space", true) ? "always" : "never");
}

/// SentencePiece's way: a visible sign stands for each space.
PreTokenizer metaspace(const Json& step, std::string_view name) {
  const std::string sign = step.at("replacement");
  const std::string scheme = prepend_scheme(step);
  const PreTokenizer split = step.value("split", true)
                                 ? splitting(Pattern::literal(sign, name), Behavior::merged_with_next)
                                 : keep_whole;
  return [=, space = Pattern::literal(" ", name)](std::string_view text, TextPlace place, TakeWord take) {
    const std::string marked = replaced(text, space, sign);
    const bool prepends =
        scheme == "always" ? place != TextPlace::continued : scheme == "first" && place == TextPlace::start;
    split(prepends && !marked.starts_with(sign) ? sign + marked : marked, place, take);
  };
}

PreTokenizer byte_level(const Json& step, std::string_view name) {
  const PreTokenizer split =
      step.value("use_regex", true) ? splitting(Pattern(kWordsOfGpt2, name), Behavior::isolated) : keep_whole;
  return [split, prepends = step.value("add_prefix_space", false)](std::string_view text, TextPlace place,
                                                                   TakeWord take) {
    if (!prepends || place == TextPlace::continued || text.starts_with(' ')) return split(text, place, take);
    split(' ' + std::string(text), place, take);
  };
}

}  // namespace

bool prepends_space(const Json& metaspace) { return prepend_scheme(metaspace) != "never"; }

Normalizer parse_normalizer(const Json& step, std::string_view name) {
  const std::map<std::string, int> forms{{"NFC", UTF8PROC_COMPOSE},
                                         {"NFD", UTF8PROC_DECOMPOSE},
                                         {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
                                         {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT}};
  const std::string type = step.at("type");
  if (forms.contains(type))
    return [options = forms.at(type)](std::string_view text, TextPlace /*place*/) {
      return in_normal_form(text, options);
    };
  if (type == "Lowercase") return in_lower_case;
  if (type == "Prepend") {
    return [prefix = step.at("prepend").get<std::string>()](std::string_view text, TextPlace place) {
      return (place == TextPlace::continued || text.empty() ? "" : prefix) + std::string(text);
    };
  }
  if (type != "Replace") refuse_setting(name, "the normalizer", step.at("type"));
  return [pattern = pattern_of(step, name), content = step.at("content").get<std::string>()](
             std::string_view text, TextPlace /*place*/) { return replaced(text, pattern, content); };
}

PreTokenizer parse_pre_tokenizer(const Json& step, std::string_view name) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") return byte_level(step, name);
  if (type == "Metaspace") return metaspace(step, name);
  if (type == "Digits")
    return splitting(Pattern(step.value("individual_digits", false) ? "\\p{N}" : "\\p{N}+", name),
                     Behavior::isolated);
  if (type != "Split") refuse_setting(name, "the pre-tokenizer", step.at("type"));
  const std::map<std::string, Behavior> behaviors{{"Removed", Behavior::removed},
                                                  {"Isolated", Behavior::isolated},
                                                  {"MergedWithPrevious", Behavior::merged_with_previous},
                                                  {"MergedWithNext", Behavior::merged_with_next},
                                                  {"Contiguous", Behavior::contiguous}};
  const auto behavior = behaviors.find(step.at("behavior").get<std::string>());
  if (behavior == behaviors.end()) refuse_setting(name, "the behavior of Split", step.at("behavior"));
  return splitting(pattern_of(step, name), behavior->second, step.value("invert", false));
}

void refuse_setting(std::string_view name, std::string_view setting, const Json& value) {
  fail("{}: {} is {}, which Shoal's tokenizer lacks. Use a model with another tokenizer.", name, setting,
       value.dump(-1, ' ', true).substr(0, 100));
}

}  // namespace shoal::detail
