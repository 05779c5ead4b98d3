#include "data/text/pattern.h"

#include <cctype>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/fail.h"

namespace shoal::detail {
namespace {

/// PCRE2's `\s` also has the Mongolian vowel separator, which is no white space to Hugging Face's tokenizers.
std::string with_unicode_white_space(std::string_view expression) {
  std::string changed;
  for (std::size_t at = 0; at < expression.size();) {
    const std::string_view unit = expression.substr(at, expression[at] == '\\' ? 2 : 1);
    changed += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
    at += unit.size();
  }
  return changed;
}

}  // namespace

struct Pattern::Code {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> compiled;
};

Pattern::Pattern(std::string_view expression, std::string_view name) {
  const std::string own = with_unicode_white_space(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = std::make_shared<const Code>(
      Code{{pcre2_compile(reinterpret_cast<PCRE2_SPTR>(own.data()), own.size(),
                          PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset,
                          nullptr),
            pcre2_code_free}});
  if (!code_->compiled) {
    fail("{}: PCRE2 cannot read the pattern \"{}\" (error {}). Check it, or install PCRE2 10.40 or later.",
         name, expression.substr(0, 100), error);
  }
}

Pattern Pattern::literal(std::string_view text, std::string_view name) {
  std::string escaped;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0 && byte > 0) escaped += '\\';
    escaped += byte;
  }
  return {escaped, name};
}

void Pattern::cut(std::string_view text, FunctionRef<void(std::string_view, bool)> visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::size_t done = 0;
  while (done < text.size()) {
    const int result =
        pcre2_match(code_->compiled.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) return visit(text.substr(done), false);
    if (result < 0)
      fail("cannot cut the text into words at byte {}: PCRE2's error {}. Shorten it.", done, result);
    const PCRE2_SIZE* const found = pcre2_get_ovector_pointer(match.get());
    if (found[0] > done) visit(text.substr(done, found[0] - done), false);
    visit(text.substr(found[0], found[1] - found[0]), true);
    done = found[1];
  }
}

}  // namespace shoal::detail
