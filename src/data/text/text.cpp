#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "data/table.h"
#include "data/text/text_file.h"
#include "data/text/vocabulary.h"
#include "data/validation_share.h"
#include "io/file.h"
#include "shoal/data.h"

namespace shoal::data {
namespace {

using detail::build_rows;
using detail::fail;

void check_context(std::int64_t context) {
  if (context < 1) fail("the context is {}. Give a window at least 1 token.", context);
}

}  // namespace

struct Text::Content {
  Content(std::string files, Vocabulary known)
      : name(std::move(files)), vocabulary(std::move(known)), tokens(vocabulary.size()) {}

  /// Row i starts at `first + indices[i] * stride`, and is padded with 0 past the end of the text.
  [[nodiscard]] Array windows(Indices indices, std::int64_t first, std::int64_t stride,
                              std::int64_t context) const {
    return build_rows<std::int32_t>(indices, context, [&](std::int64_t index, std::span<std::int32_t> row) {
      const std::int64_t start = first + index * stride;
      const std::int64_t length = std::min(context, tokens.size() - start);
      tokens.read(start, row.first(static_cast<std::size_t>(length)));
      std::fill(row.begin() + length, row.end(), 0);
    });
  }

  [[nodiscard]] std::int64_t training_size() const {
    return tokens.size() - std::max<std::int64_t>(1, tokens.size() / kValidationShare);
  }

  std::string name;
  Vocabulary vocabulary;
  detail::TokenStore tokens;
  std::string fingerprint;
};

Text::Text(const Paths& files, std::optional<Vocabulary> vocabulary, const TextOptions& options) {
  using Piece = detail::TextFiles::Piece;
  detail::TextFiles texts(files, options);
  const std::optional<std::int32_t> end = vocabulary ? vocabulary->end_of_text() : std::nullopt;
  const auto for_each_piece = [&](detail::FunctionRef<void(const Piece&)> visit) {
    bool is_in_line = false;
    texts.for_each_piece([&](const Piece& piece) {
      if (piece.starts_file && is_in_line && !end) visit({"\n", piece.file, 1, false});
      visit(piece);
      is_in_line = !piece.text.ends_with('\n');
    });
  };
  if (!vocabulary) {
    detail::CharacterSet characters;
    for_each_piece([&](const Piece& piece) { characters.add(piece.text); });
    vocabulary = characters.vocabulary();
  }
  const auto content = std::make_shared<Content>(files.name(), std::move(*vocabulary));
  detail::Checksum checksum;
  checksum.add_text(content->vocabulary.characters());
  const detail::Tokenizer& tokenizer = *content->vocabulary.content().tokenizer;
  for_each_piece([&](const Piece& piece) {
    if (piece.starts_file && end && content->tokens.size() > 0) {
      content->tokens.append(std::span(&*end, 1));
      checksum.add_text("");
    }
    if (piece.starts_file) content->tokens.append(tokenizer.table().before_text);
    content->tokens.append(tokenizer.encode(
        {.text = piece.text, .name = piece.file, .first_line = piece.line, .continues = !piece.starts_file}));
    checksum.add(detail::bytes_of(piece.text));
  });
  checksum.add_text("");
  if (content->tokens.size() == 0) fail("{}: the file is empty. Pass one with text in it.", content->name);
  if (content->tokens.size() < 2)
    fail("{}: one token leaves nothing to predict. Pass a longer text.", content->name);
  content->fingerprint = checksum.hex();
  content_ = content;
}

const Vocabulary& Text::vocabulary() const { return content_->vocabulary; }

std::int64_t Text::size() const { return content_->tokens.size(); }

Source<Examples> Text::training(std::int64_t context) const {
  check_context(context);
  const std::int64_t count = content_->training_size() - context;
  if (count < 1) {
    fail(
        "{}: {} of its {} tokens train, too few for a context of {}. Pass a longer text, or a smaller "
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
