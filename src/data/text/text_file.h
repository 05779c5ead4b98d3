#pragma once

// What the readers of text share.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "data/row_store.h"
#include "io/input_files.h"
#include "shoal/data.h"

namespace shoal::detail {

/// Unicode's property White_Space.
bool is_white_space(char32_t character);
/// Valid UTF-8 without the white space at one end.
std::string_view trim_front(std::string_view text);
std::string_view trim_back(std::string_view text);
std::string as_utf8(char32_t code_point);

/// Counted from 1.
std::int64_t line_at(std::string_view text, std::size_t offset);
/// `name` is for the error.
void check_utf8(std::string_view text, std::string_view name);

/// All of a small file, as `decode_text` gives it.
std::string read_text(const std::filesystem::path& path);

/// Files of text that are read in pieces, any number of times.
class TextFiles {
 public:
  struct Piece {
    std::string_view text;
    const std::string& file;
    /// Of its first character, counted from 1.
    std::int64_t line;
    bool starts_file;
  };

  TextFiles(const Paths& paths, const data::TextOptions& options);

  /// A piece ends where every tokenizer would cut the whole text too.
  void for_each_piece(FunctionRef<void(const Piece&)> visit);
  /// A piece is a line of JSON Lines, or an element of a file that is one JSON array.
  void for_each_json_record(FunctionRef<void(const Piece&)> visit);

 private:
  /// `peek` gives the next piece of a file, or nothing at its end.
  void read(FunctionRef<std::string_view(InputStream&, std::int64_t line)> peek,
            FunctionRef<void(const Piece&)> visit);

  std::vector<InputFile> files_;
  std::string encoding_;
  SlowProgress progress_;
};

/// Gathers the distinct characters of many texts.
class CharacterSet {
 public:
  void add(std::string_view text);
  [[nodiscard]] data::Vocabulary vocabulary() const { return data::Vocabulary(distinct_); }

 private:
  std::vector<bool> seen_ = std::vector<bool>(0x110000);
  std::string distinct_;
};

/// Tokens in the fewest bytes that their vocabulary allows, on the disk if they are many.
class TokenStore {
 public:
  explicit TokenStore(std::int64_t vocabulary_size);

  void append(std::span<const std::int32_t> tokens);
  /// Fills `tokens` with those from `first` on.
  void read(std::int64_t first, std::span<std::int32_t> tokens) const;
  [[nodiscard]] std::int64_t size() const { return rows_.rows(); }

 private:
  std::size_t width_;
  RowStore rows_;
};

/// Calls `visit(line, number)` for each line, without its end.
template <class Visit>
void for_each_line(std::string_view text, const Visit& visit) {
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    visit(line, number);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
}

/// A row of `context` elements per index, each written by `fill(index, row)`.
template <class T, class Fill>
Array build_rows(data::Indices indices, std::int64_t context, const Fill& fill) {
  return Array::build(dtype_of<T>(), {std::ssize(indices), context}, [&](std::span<std::byte> bytes) {
    const auto length = static_cast<std::size_t>(context);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      fill(indices[i], std::span<T>(reinterpret_cast<T*>(bytes.data()) + i * length, length));
    }
  });
}

}  // namespace shoal::detail
