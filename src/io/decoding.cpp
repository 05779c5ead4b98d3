#include "io/decoding.h"

#include <array>
#include <memory>
#include <utility>

#include <iconv.h>
#include <utf8.h>

#include "base/fail.h"
#include "io/csv.h"

namespace shoal::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kLongestCharacter = 8;
/// UTF-32's mark begins as UTF-16's does, so it comes first.
constexpr std::array<std::pair<std::string_view, const char*>, 5> kByteOrderMarks{
    {{"\xEF\xBB\xBF", "UTF-8"},
     {"\xFF\xFE\0\0"sv, "UTF-32LE"},
     {"\0\0\xFE\xFF"sv, "UTF-32BE"},
     {"\xFF\xFE", "UTF-16LE"},
     {"\xFE\xFF", "UTF-16BE"}}};

class Decoder {
 public:
  Decoder(InputStream input, std::string encoding)
      : input_(std::move(input)), encoding_(std::move(encoding)) {
    iconv_t opened = ::iconv_open("UTF-8", encoding_.c_str());
    if (reinterpret_cast<std::intptr_t>(opened) == -1)
      fail("there is no encoding {}. Choose one that `iconv --list` shows.", quote(encoding_));
    converter_.reset(opened);
  }

  std::size_t read(std::span<char> room) {
    for (;;) {
      const std::string_view bytes = input_.peek(kLongestCharacter);
      if (bytes.empty()) return 0;
      if (const std::size_t kept = unify_line_ends(room.first(convert(bytes, room))); kept > 0) return kept;
    }
  }

 private:
  std::size_t convert(std::string_view bytes, std::span<char> room) {
    char* from = const_cast<char*>(bytes.data());
    char* to = room.data();
    std::size_t unread = bytes.size();
    std::size_t free = room.size();
    ::iconv(converter_.get(), &from, &unread, &to, &free);
    const std::string_view text(room.data(), to);
    // What came before a bad or an incomplete character goes out first, so that the line is right. iconv lets
    // numbers pass that are beyond Unicode.
    if (unread == bytes.size() || !utf8::is_valid(text.begin(), text.end())) {
      fail(
          "{}:{}: the text is not valid {}. Save it as UTF-8, or name its encoding, such as --encoding "
          "windows-1252 for a file from Excel.",
          input_.name(), line_, encoding_);
    }
    if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
      fail(
          "{}:{}: there is a zero byte, so this is not text in {}. If it is UTF-16 without a byte-order "
          "mark, "
          "pass --encoding utf-16le.",
          input_.name(), line_ + count_line_ends(text.substr(0, zero)), encoding_);
    }
    input_.consume(bytes.size() - unread);
    return text.size();
  }

  std::size_t unify_line_ends(std::span<char> text) {
    std::size_t kept = text.size();
    if (after_return_ || std::string_view(text.data(), text.size()).find('\r') != std::string_view::npos) {
      kept = 0;
      for (const char letter : text) {
        if (!std::exchange(after_return_, letter == '\r') || letter != '\n')
          text[kept++] = letter == '\r' ? '\n' : letter;
      }
    }
    line_ += count_line_ends({text.data(), kept});
    return kept;
  }

  InputStream input_;
  std::string encoding_;
  std::unique_ptr<void, int (*)(iconv_t)> converter_{nullptr, ::iconv_close};
  bool after_return_ = false;
  std::int64_t line_ = 1;
};

}  // namespace

InputStream decode_text(InputStream input, std::string encoding) {
  for (const auto& [mark, marked] : kByteOrderMarks) {
    if (!input.peek(mark.size()).starts_with(mark)) continue;
    input.consume(mark.size());
    encoding = marked;
    break;
  }
  std::string name = input.name();
  const auto decoder = std::make_shared<Decoder>(std::move(input), encoding.empty() ? "UTF-8" : encoding);
  return {std::move(name), [decoder](std::span<char> room) { return decoder->read(room); }};
}

}  // namespace shoal::detail
