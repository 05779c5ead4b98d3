#include "data/text/text_file.h"

#include <algorithm>

#include <utf8.h>

#include "base/fail.h"
#include "data/text/json_records.h"
#include "io/csv.h"
#include "io/decoding.h"
#include "io/limits.h"

namespace shoal::detail {
namespace {

/// The last place where `blank` follows a visible character, or 0. No tokenizer's word spans such a space,
/// and few span such a line end.
std::size_t last_word_end(std::string_view text, char blank) {
  for (std::size_t at = text.rfind(blank); at != std::string_view::npos && at > 0;
       at = text.rfind(blank, at - 1)) {
    auto before = text.begin() + at;
    if (!is_white_space(utf8::unchecked::prior(before))) return at;
  }
  return 0;
}

std::string_view peek_piece(InputStream& input) {
  for (std::size_t wanted = 4 * InputStream::kChunk;; wanted *= 2) {
    const std::string_view text = input.peek(wanted);
    if (text.size() < wanted) return text;
    for (const char blank : {' ', '\n'}) {
      if (const std::size_t end = last_word_end(text, blank); end > 0) return text.substr(0, end);
    }
    // The decoder gives whole characters, so only a word of this length is ever cut.
    if (std::ssize(text) >= data::kMaxRowBytes) return text;
  }
}

}  // namespace

bool is_white_space(char32_t character) {
  constexpr std::u32string_view kOthers = U" \u0085\u00A0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (character >= '\t' && character <= '\r') || (character >= 0x2000 && character <= 0x200A) ||
         kOthers.find(character) != std::u32string_view::npos;
}

std::string_view trim_front(std::string_view text) {
  for (auto next = text.begin(); next != text.end() && is_white_space(utf8::unchecked::next(next));)
    text = {next, text.end()};
  return text;
}

std::string_view trim_back(std::string_view text) {
  for (auto end = text.end(); end != text.begin() && is_white_space(utf8::unchecked::prior(end));)
    text = {text.begin(), end};
  return text;
}

std::string as_utf8(char32_t code_point) {
  std::string text;
  utf8::unchecked::append(code_point, std::back_inserter(text));
  return text;
}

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

std::string read_text(const std::filesystem::path& path) {
  std::string text = decode_text(decompress(InputStream::open(path))).read_rest();
  if (text.empty()) fail("{}: the file is empty. Pass one with text in it.", path.string());
  return text;
}

TextFiles::TextFiles(const Paths& paths, const data::TextOptions& options)
    : encoding_(options.encoding), progress_(options.progress) {
  for (const std::filesystem::path& path :
       list_files(paths, [](const auto& folder) { return files_below(folder); }))
    files_.emplace_back(path);
  if (files_.empty()) fail("{} holds no files. Name a text.", paths.name());
}

void TextFiles::read(FunctionRef<std::string_view(InputStream&, std::int64_t)> peek,
                     FunctionRef<void(const Piece&)> visit) {
  for (const InputFile& file : files_) {
    InputStream input = decode_text(file.open(&progress_), encoding_);
    std::int64_t line = 1;
    for (std::string_view text = peek(input, line); !text.empty(); text = peek(input, line)) {
      visit({text, file.name(), line, input.offset() == 0});
      line += count_line_ends(text);
      input.consume(text.size());
    }
  }
}

void TextFiles::for_each_piece(FunctionRef<void(const Piece&)> visit) {
  read([](InputStream& input, std::int64_t /*line*/) { return peek_piece(input); }, visit);
}

void TextFiles::for_each_json_record(FunctionRef<void(const Piece&)> visit) {
  JsonRecords records;
  read([&](InputStream& input, std::int64_t line) { return records.peek(input, line); },
       [&](const Piece& piece) {
         if (records.is_at_record())
           visit({without_line_end(piece.text), piece.file, piece.line, piece.starts_file});
       });
}

void CharacterSet::add(std::string_view text) {
  for (auto next = text.begin(); next != text.end();) {
    const auto start = next;
    const std::size_t code_point = utf8::unchecked::next(next);
    if (seen_[code_point]) continue;
    seen_[code_point] = true;
    distinct_.append(start, next);
  }
}

TokenStore::TokenStore(std::int64_t vocabulary_size)
    : width_(vocabulary_size <= 1 << 8    ? 1
             : vocabulary_size <= 1 << 16 ? 2
                                          : 4),
      rows_(width_) {}

void TokenStore::append(std::span<const std::int32_t> tokens) {
  const auto store = [&](const auto& narrowed) { rows_.append(std::as_bytes(std::span(narrowed))); };
  if (width_ == 1) return store(std::vector<std::uint8_t>(tokens.begin(), tokens.end()));
  width_ == 2 ? store(std::vector<std::uint16_t>(tokens.begin(), tokens.end())) : store(tokens);
}

void TokenStore::read(std::int64_t first, std::span<std::int32_t> tokens) const {
  const auto widen = [&](auto narrowed) {
    rows_.read_from(first, std::as_writable_bytes(std::span(narrowed)));
    std::ranges::copy(narrowed, tokens.begin());
  };
  if (width_ == 1) return widen(std::vector<std::uint8_t>(tokens.size()));
  width_ == 2 ? widen(std::vector<std::uint16_t>(tokens.size()))
              : rows_.read_from(first, std::as_writable_bytes(tokens));
}

}  // namespace shoal::detail
