// JSON Lines of prompts and their completions.

#include <algorithm>
#include <memory>

#include "data/table.h"
#include "data/text/text_file.h"
#include "data/validation_share.h"
#include "io/file.h"
#include "io/json.h"

namespace shoal::data {
namespace {

using detail::fail;
using Tokens = std::vector<std::int32_t>;

constexpr std::string_view kRemedy = R"(Write each line as {"prompt": "...", "completion": "..."}.)";

struct Written {
  /// The file and the line.
  std::string place;
  std::string prompt, completion;
};

struct Example {
  Tokens tokens;
  std::int64_t first_target = 0;
};

void for_each_example(detail::TextFiles& files, detail::FunctionRef<void(const Written&)> visit) {
  files.for_each_line([&](const detail::TextFiles::Piece& line) {
    if (line.text.find_first_not_of(" \t") == std::string_view::npos) return;
    const std::string place = fmt::format("{}:{}", line.file, line.line);
    const nlohmann::json object = detail::parse_object(line.text, place, kRemedy);
    const auto field = [&](const char* key) {
      if (!object.contains(key) || !object[key].is_string())
        fail("{}: \"{}\" is missing, or is not a string. {}", place, key, kRemedy);
      return object[key].get<std::string>();
    };
    visit({place, field("prompt"), field("completion")});
  });
}

Example encode(const Written& line, const Vocabulary& vocabulary, std::int64_t context) {
  Example example{vocabulary.encode(line.prompt, line.place + ": prompt")};
  const std::optional<std::int32_t> end = vocabulary.end_of_text();
  if (example.tokens.empty() && end) example.tokens.push_back(*end);
  example.first_target = std::max<std::int64_t>(std::ssize(example.tokens), 1);
  std::ranges::copy(vocabulary.encode(line.completion, line.place + ": completion"),
                    std::back_inserter(example.tokens));
  if (end) example.tokens.push_back(*end);
  if (example.first_target >= std::ssize(example.tokens))
    fail("{}: the completion leaves nothing to predict. Remove the line.", line.place);
  if (std::ssize(example.tokens) - 1 > context) {
    fail("{}: the example takes a context of {} tokens, and there are {}. Shorten it, or raise --context.",
         line.place, example.tokens.size() - 1, context);
  }
  return example;
}

/// All examples, on the disk if they are many.
struct ExampleStore {
  struct Extent {
    std::int64_t start = 0, length = 0, first_target = 0;
  };

  explicit ExampleStore(const Vocabulary& vocabulary) : tokens(vocabulary.size()) {}

  void append(const Example& example) {
    const Extent extent{tokens.size(), std::ssize(example.tokens) - 1, example.first_target};
    extents.append(std::as_bytes(std::span(&extent, 1)));
    tokens.append(example.tokens);
    longest = std::max(longest, extent.length);
  }

  [[nodiscard]] Extent extent_of(std::int64_t example) const {
    Extent extent;
    extents.read_from(example, std::as_writable_bytes(std::span(&extent, 1)));
    return extent;
  }

  [[nodiscard]] Examples read(Indices examples) const {
    const auto from = [&](std::int64_t first) {
      return detail::build_rows<std::int32_t>(
          examples, longest, [&](std::int64_t example, std::span<std::int32_t> row) {
            const Extent extent = extent_of(example);
            tokens.read(extent.start + first, row.first(static_cast<std::size_t>(extent.length)));
            std::fill(row.begin() + extent.length, row.end(), 0);
          });
    };
    const auto mark = [&](std::int64_t example, std::span<bool> row) {
      const Extent extent = extent_of(example);
      std::ranges::fill(row, false);
      std::fill(row.begin() + extent.first_target - 1, row.begin() + extent.length, true);
    };
    return {from(0), from(1), detail::build_rows<bool>(examples, longest, mark)};
  }

  detail::TokenStore tokens;
  detail::RowStore extents{sizeof(Extent)};
  std::int64_t longest = 0;
};

/// Its example i is number `example_at(i)` of the store.
Source<Examples> source_of(const std::shared_ptr<const ExampleStore>& store, std::int64_t size,
                           const std::function<std::int64_t(std::int64_t)>& example_at,
                           std::string fingerprint) {
  const auto read = [=](Indices indices) {
    detail::check_indices(indices, size);
    std::vector<std::int64_t> examples;
    for (const std::int64_t index : indices) examples.push_back(example_at(index));
    return store->read(examples);
  };
  return {size, read, std::move(fingerprint)};
}

}  // namespace

Completions read_completions(const Paths& files, std::int64_t context, std::optional<Vocabulary> vocabulary,
                             const TextOptions& options) {
  detail::TextFiles lines(files, options);
  if (!vocabulary) {
    detail::CharacterSet characters;
    for_each_example(lines, [&](const Written& line) { characters.add(line.prompt + line.completion); });
    vocabulary = characters.vocabulary().with_end_of_text();
  }
  const auto store = std::make_shared<ExampleStore>(*vocabulary);
  for_each_example(lines, [&](const Written& line) { store->append(encode(line, *vocabulary, context)); });
  const std::int64_t count = store->extents.rows();
  if (count == 0) fail("{}: there is no example in it. {}", files.name(), kRemedy);
  detail::Checksum checksum;
  lines.for_each_piece(
      [&](const detail::TextFiles::Piece& piece) { checksum.add(detail::bytes_of(piece.text)); });
  checksum.add_text("");

  // The last of each run of this many validates.
  const std::int64_t run = std::min(kValidationShare, count);
  return {source_of(
              store, count - count / run, [=](std::int64_t i) { return i + i / (run - 1); }, checksum.hex()),
          source_of(
              store, count / run, [=](std::int64_t i) { return i * run + run - 1; },
              checksum.hex() + "+validation"),
          source_of(store, count, std::identity(), checksum.hex() + "+whole"), std::move(*vocabulary)};
}

}  // namespace shoal::data
