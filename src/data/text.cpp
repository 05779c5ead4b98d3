#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>
#include <variant>

#include <utf8.h>

#include "base/fail.h"
#include "base/numeric.h"
#include "data/file.h"
#include "data/table.h"
#include "shoal/data.h"

namespace shoal::data {
namespace {

namespace fs = std::filesystem;
using detail::fail;

constexpr std::int64_t kValidationShare = 10;
constexpr char32_t kCodePointLimit = 0x110000;

std::int64_t line_at(std::string_view text, std::size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

void check_utf8(std::string_view text, std::string_view name) {
  const auto offset = static_cast<std::size_t>(utf8::find_invalid(text.begin(), text.end()) - text.begin());
  if (offset == text.size()) return;
  fail(
      "{}:{}: byte {:#04x} at offset {} is not valid UTF-8. Save the text as UTF-8, or convert it with "
      "iconv.",
      name, line_at(text, offset), static_cast<unsigned char>(text[offset]), offset);
}

/// Calls `function(code point, byte offset)` for each character of valid UTF-8.
template <class Function>
void for_each_character(std::string_view text, const Function& function) {
  for (auto next = text.begin(); next != text.end();) {
    const auto offset = static_cast<std::size_t>(next - text.begin());
    function(static_cast<char32_t>(utf8::unchecked::next(next)), offset);
  }
}

void append_character(char32_t code_point, std::string& text) {
  utf8::unchecked::append(code_point, std::back_inserter(text));
}

template <class Token>
std::vector<Token> tokenize(std::string_view text, const std::vector<char32_t>& code_points,
                            std::string_view name) {
  std::vector<std::int32_t> tokens_by_code_point(code_points.empty() ? 0 : code_points.back() + 1, -1);
  for (std::size_t i = 0; i < code_points.size(); ++i) {
    tokens_by_code_point[code_points[i]] = static_cast<std::int32_t>(i);
  }
  std::vector<Token> tokens;
  tokens.reserve(static_cast<std::size_t>(utf8::unchecked::distance(text.begin(), text.end())));
  for_each_character(text, [&](char32_t code_point, std::size_t offset) {
    if (code_point >= tokens_by_code_point.size() || tokens_by_code_point[code_point] < 0) {
      std::string character;
      append_character(code_point < ' ' ? U'\uFFFD' : code_point, character);
      fail(
          "{}:{}: the character \"{}\" (U+{:04X}) is not among the {} that the model knows. Replace it, or "
          "train a new model on text that has it.",
          name, line_at(text, offset), character, static_cast<std::uint32_t>(code_point), code_points.size());
    }
    tokens.push_back(static_cast<Token>(tokens_by_code_point[code_point]));
  });
  return tokens;
}

/// Valid UTF-8 with no byte-order mark, whose lines end in "\n".
std::string read_text(const fs::path& path) {
  std::string text = detail::read_file(path);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("{}: the text is UTF-16. Save it as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8.",
         path.string());
  }
  if (const std::size_t offset = text.find('\0'); offset != std::string::npos) {
    fail("{}: there is a zero byte at offset {}, as in binary files and UTF-16. Pass UTF-8 text.",
         path.string(), offset);
  }
  check_utf8(text, path.string());

  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::size_t kept = 0;
  for (std::size_t i = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  if (text.empty()) fail("{}: the file is empty. Pass one with text in it.", path.string());
  return text;
}

/// A row of `context` elements per index, each written by `fill(index, row)`.
template <class T, class Fill>
Array build_rows(Indices indices, std::int64_t context, const Fill& fill) {
  return Array::build(dtype_of<T>(), {std::ssize(indices), context}, [&](std::span<std::byte> bytes) {
    const auto length = static_cast<std::size_t>(context);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      fill(indices[i], std::span<T>(reinterpret_cast<T*>(bytes.data()) + i * length, length));
    }
  });
}

void check_context(std::int64_t context) {
  if (context < 1) fail("the context is {}. Give a window at least 1 character.", context);
}

}  // namespace

Vocabulary::Vocabulary(std::string_view text) {
  check_utf8(text, "vocabulary");
  std::vector<bool> seen(kCodePointLimit);
  for_each_character(text, [&](char32_t code_point, std::size_t /*offset*/) {
    if (seen[code_point]) return;
    seen[code_point] = true;
    code_points_.push_back(code_point);
  });
  std::ranges::sort(code_points_);
}

std::string Vocabulary::characters() const {
  std::string text;
  for (const char32_t code_point : code_points_) append_character(code_point, text);
  return text;
}

std::vector<std::int32_t> Vocabulary::encode(std::string_view text, std::string_view name) const {
  check_utf8(text, name);
  return tokenize<std::int32_t>(text, code_points_, name);
}

std::string Vocabulary::decode(std::span<const std::int32_t> tokens) const {
  std::string text;
  for (const std::int32_t token : tokens) {
    if (token < 0 || token >= size()) fail("decode: there is no token {}. Use 0 to {}.", token, size() - 1);
    append_character(code_points_[static_cast<std::size_t>(token)], text);
  }
  return text;
}

struct Text::Content {
  /// Row i starts at `first + indices[i] * stride`, and is padded with 0 past the end of the text.
  [[nodiscard]] Array windows(Indices indices, std::int64_t first, std::int64_t stride,
                              std::int64_t context) const {
    return build_rows<std::int32_t>(indices, context, [&](std::int64_t index, std::span<std::int32_t> row) {
      const std::int64_t start = first + index * stride;
      const auto copy = [&](const auto& all) {
        return std::copy_n(all.begin() + start, std::min(context, size - start), row.begin());
      };
      std::fill(std::visit(copy, tokens), row.end(), 0);
    });
  }

  [[nodiscard]] std::int64_t training_size() const {
    return size - std::max<std::int64_t>(1, size / kValidationShare);
  }

  std::string name;
  Vocabulary vocabulary;
  /// Most texts need one byte per character.
  std::variant<std::vector<std::uint8_t>, std::vector<std::int32_t>> tokens{};
  std::int64_t size = 0;
  std::string fingerprint{};
};

Text::Text(const fs::path& file, std::optional<Vocabulary> vocabulary) {
  const std::string text = read_text(file);
  Content content{file.string(), vocabulary ? std::move(*vocabulary) : Vocabulary(text)};
  const std::vector<char32_t>& code_points = content.vocabulary.code_points_;
  if (code_points.size() <= std::numeric_limits<std::uint8_t>::max() + 1) {
    content.tokens = tokenize<std::uint8_t>(text, code_points, content.name);
  } else {
    content.tokens = tokenize<std::int32_t>(text, code_points, content.name);
  }
  content.size = std::visit([](const auto& tokens) { return std::ssize(tokens); }, content.tokens);
  if (content.size < 2)
    fail("{}: one character leaves nothing to predict. Pass a longer text.", content.name);
  detail::Checksum checksum;
  checksum.add_text(content.vocabulary.characters());
  checksum.add_text(text);
  content.fingerprint = checksum.hex();
  content_ = std::make_shared<const Content>(std::move(content));
}

const Vocabulary& Text::vocabulary() const { return content_->vocabulary; }

std::int64_t Text::size() const { return content_->size; }

Source<Examples> Text::training(std::int64_t context) const {
  check_context(context);
  const std::int64_t count = content_->training_size() - context;
  if (count < 1) {
    fail(
        "{}: {} of its {} characters train, too few for a context of {}. Pass a longer text, or a smaller "
        "--context.",
        content_->name, content_->training_size(), size(), context);
  }
  return {count,
          [content = content_, count, context](Indices indices) {
            detail::check_indices(indices, count);
            return Examples{content->windows(indices, 0, 1, context),
                            content->windows(indices, 1, 1, context)};
          },
          content_->fingerprint};
}

Source<Examples> Text::validation(std::int64_t context) const {
  return scored_from(content_->training_size(), context);
}

Source<Examples> Text::whole(std::int64_t context) const { return scored_from(1, context); }

Source<Examples> Text::scored_from(std::int64_t first_target, std::int64_t context) const {
  check_context(context);
  const std::int64_t targets = size() - first_target;
  const std::int64_t count = detail::ceil_div(targets, context);
  return {count,
          [=, content = content_](Indices indices) {
            detail::check_indices(indices, count);
            const auto mark = [&](std::int64_t index, std::span<bool> row) {
              const auto end = std::fill_n(row.begin(), std::min(context, targets - index * context), true);
              std::fill(end, row.end(), false);
            };
            return Examples{content->windows(indices, first_target - 1, context, context),
                            content->windows(indices, first_target, context, context),
                            build_rows<bool>(indices, context, mark)};
          },
          fmt::format("{}+{}", content_->fingerprint, first_target)};
}

}  // namespace shoal::data
