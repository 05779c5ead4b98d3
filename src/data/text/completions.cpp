// Examples in JSON: chats, prompts with their completions, and texts.

#include <algorithm>
#include <bit>
#include <memory>

#include "base/numeric.h"
#include "data/table.h"
#include "data/text/text_file.h"
#include "data/text/vocabulary.h"
#include "data/validation_share.h"
#include "io/file.h"
#include "io/json.h"

namespace shoal::data {
namespace {

using detail::fail;
using Tokens = std::vector<std::int32_t>;

constexpr std::string_view kRemedy =
    R"(Give each example "messages", "prompt" and "completion", "instruction" and "output", or "text".)";

struct Written {
  /// The file and the line.
  std::string place;
  /// Set for a chat, whose first `given` messages are not learnt.
  std::vector<Message> messages{};
  std::size_t given = 0;
  std::string prompt{}, completion{};
  /// A text is a completion without a prompt, which may be cut.
  bool is_text = false;
};

Written parse_example(std::string_view json, const std::string& place) {
  nlohmann::json object = detail::parse_object(json, place, kRemedy);
  const auto has = [&](const char* key) { return !object[key].is_null(); };
  const auto field = [&](const char* key) {
    if (!object[key].is_string()) fail("{}: \"{}\" is missing, or is not a string. {}", place, key, kRemedy);
    return object[key].get<std::string>();
  };
  for (const char* key : {"tools", "functions", "history"}) {
    if (!object[key].empty())
      fail("{}: Shoal has no use for \"{}\". Leave it out, or write it as messages.", place, key);
  }
  Written example{place};
  if (has("messages")) {
    example.messages = detail::parse_messages(object["messages"], place);
  } else if (object["prompt"].is_array()) {
    example.messages = detail::parse_messages(object["prompt"], place + ": prompt");
    example.given = example.messages.size();
    std::ranges::move(detail::parse_messages(object["completion"], place + ": completion"),
                      std::back_inserter(example.messages));
  } else if (has("prompt") || has("completion")) {
    example.prompt = field("prompt");
    example.completion = field("completion");
  } else if (has("instruction") || has("output")) {
    const std::string input = has("input") ? field("input") : "";
    example.messages = {{"user", field("instruction") + (input.empty() ? "" : "\n\n" + input)},
                        {"assistant", field("output")}};
  } else {
    if (!has("text")) fail("{}: this is no example. {}", place, kRemedy);
    example.completion = field("text");
    example.is_text = true;
  }
  if (!object["system"].is_string() || field("system").empty() || example.is_text) return example;
  if (example.messages.empty() ||
      (example.messages.front().role == "system" && example.messages.front().content != field("system")))
    fail("{}: the example has no place for its \"system\". Leave that out, or write all as messages.", place);
  if (example.messages.front().role != "system") {
    example.messages.insert(example.messages.begin(), {"system", field("system")});
    ++example.given;
  }
  return example;
}

void for_each_example(detail::TextFiles& files, detail::FunctionRef<void(const Written&)> visit) {
  files.for_each_json_record([&](const detail::TextFiles::Piece& record) {
    visit(parse_example(record.text, fmt::format("{}:{}", record.file, record.line)));
  });
}

Vocabulary characters_in(detail::TextFiles& files) {
  detail::CharacterSet characters;
  for_each_example(files, [&](const Written& example) {
    characters.add(example.prompt + example.completion);
    for (const Message& message : example.messages) characters.add(message.content);
    if (!example.messages.empty()) characters.add("<|im_start|>system user assistant\n");
  });
  return characters.vocabulary().with_end_of_text();
}

ChatTokens encode_completion(const Written& example, const Vocabulary& vocabulary) {
  const detail::Tokenizer& tokenizer = *vocabulary.content().tokenizer;
  const std::optional<std::int32_t> end = vocabulary.end_of_text();
  ChatTokens encoded;
  const auto add = [&](const Tokens& tokens, bool is_answer) {
    encoded.tokens.insert(encoded.tokens.end(), tokens.begin(), tokens.end());
    encoded.is_answer.resize(encoded.tokens.size(), is_answer);
  };
  add(tokenizer.table().before_text, false);
  add(tokenizer.encode({example.prompt, example.place + ": prompt"}), false);
  if (encoded.tokens.empty() && end) add({*end}, false);
  add(tokenizer.encode({.text = example.completion,
                        .name = example.place + (example.is_text ? ": text" : ": completion"),
                        .continues = !example.prompt.empty()}),
      true);
  if (end) add({*end}, true);
  return encoded;
}

ChatTokens encode_chat(const Written& example, const Vocabulary& vocabulary) {
  ChatTokens encoded = vocabulary.encode_chat(example.messages, /*asks_for_answer=*/false, example.place);
  auto first = encoded.is_answer.begin();
  for (const Message& message : std::span(example.messages).first(example.given)) {
    if (message.role == "assistant")
      first = std::find(std::find(first, encoded.is_answer.end(), true), encoded.is_answer.end(), false);
  }
  std::fill(encoded.is_answer.begin(), first, false);
  // Nothing is learnt from what follows the last answer.
  while (!encoded.is_answer.empty() && !encoded.is_answer.back()) encoded.is_answer.pop_back();
  encoded.tokens.resize(encoded.is_answer.size());
  return encoded;
}

/// Each length is compiled once, so lengths are rounded up: to four between one power of two and the next.
std::int64_t padded_length(std::int64_t length) {
  constexpr std::int64_t kLeastStep = 8;
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(length)));
  return detail::round_up(length, std::max(kLeastStep, power / 4));
}

/// All examples, on the disk if they are many.
struct ExampleStore {
  /// `length` counts the inputs, which are all tokens but the last.
  struct Extent {
    std::int64_t start = 0, length = 0, record = 0;
  };

  ExampleStore(std::int64_t tokens, bool pads_all) : marked(2 * tokens), pads_to_longest(pads_all) {}

  /// As examples of at most `window` inputs.
  void append(const ChatTokens& example, std::int64_t window) {
    const std::int64_t inputs = std::ssize(example.tokens) - 1;
    for (std::int64_t first = 0; first < inputs; first += window) {
      const Extent extent{marked.size() + first, std::min(window, inputs - first), records};
      extents.append(std::as_bytes(std::span(&extent, 1)));
      longest = std::max(longest, extent.length);
    }
    Tokens numbers;
    for (std::size_t i = 0; i < example.tokens.size(); ++i)
      numbers.push_back(2 * example.tokens[i] + (example.is_answer[i] ? 1 : 0));
    marked.append(numbers);
    ++records;
  }

  [[nodiscard]] Extent extent_of(std::int64_t example) const {
    Extent extent;
    extents.read_from(example, std::as_writable_bytes(std::span(&extent, 1)));
    return extent;
  }

  [[nodiscard]] Examples read(Indices examples) const {
    std::int64_t length = pads_to_longest ? longest : 1;
    for (const std::int64_t example : examples) length = std::max(length, extent_of(example).length);
    const auto rows_of = [&]<class T>(std::int64_t first, T (*pick)(std::int32_t)) {
      return detail::build_rows<T>(
          examples, std::min(padded_length(length), longest), [&](std::int64_t example, std::span<T> row) {
            const Extent extent = extent_of(example);
            Tokens numbers(extent.length);
            marked.read(extent.start + first, numbers);
            std::fill(std::ranges::transform(numbers, row.begin(), pick).out, row.end(), T{});
          });
    };
    const auto token = +[](std::int32_t number) { return number / 2; };
    return {rows_of(0, token), rows_of(1, token),
            rows_of(1, +[](std::int32_t number) { return number % 2 == 1; })};
  }

  /// Twice each token, and one more if it is a target.
  detail::TokenStore marked;
  bool pads_to_longest;
  detail::RowStore extents{sizeof(Extent)};
  std::int64_t longest = 0, records = 0;
};

/// The examples of the records that `has_record` chooses.
Source<Examples> source_of(const std::shared_ptr<const ExampleStore>& store,
                           detail::FunctionRef<bool(std::int64_t)> has_record, std::string fingerprint) {
  const auto chosen = std::make_shared<detail::RowStore>(sizeof(std::int64_t));
  for (std::int64_t example = 0; example < store->extents.rows(); ++example) {
    if (has_record(store->extent_of(example).record)) chosen->append(std::as_bytes(std::span(&example, 1)));
  }
  const auto read = [store, chosen](Indices indices) {
    detail::check_indices(indices, chosen->rows());
    std::vector<std::int64_t> examples(indices.size());
    chosen->read(indices, std::as_writable_bytes(std::span(examples)));
    return store->read(examples);
  };
  return {chosen->rows(), read, std::move(fingerprint)};
}

}  // namespace

Completions read_completions(const Paths& files, std::int64_t context, std::optional<Vocabulary> vocabulary,
                             const TextOptions& options) {
  detail::TextFiles lines(files, options);
  if (!vocabulary) vocabulary = characters_in(lines);
  if (context < 1) fail("the context is {}. Give an example at least 1 token.", context);
  std::int64_t chats = 0;
  // A token that a chat's template may add to the vocabulary has to fit too.
  const auto store = std::make_shared<ExampleStore>(vocabulary->size() + 1, options.pads_to_longest);
  for_each_example(lines, [&](const Written& example) {
    if (!example.messages.empty() && chats++ == 0) vocabulary = vocabulary->with_chat_template();
    const ChatTokens encoded =
        (example.messages.empty() ? encode_completion : encode_chat)(example, *vocabulary);
    if (encoded.tokens.size() < 2 || !encoded.is_answer.back())
      fail("{}: the example leaves nothing to predict. Give it an answer, or remove it.", example.place);
    if (!example.is_text && std::ssize(encoded.tokens) - 1 > context) {
      fail("{}: the example takes a context of {} tokens, and there are {}. Shorten it, or raise --context.",
           example.place, encoded.tokens.size() - 1, context);
    }
    store->append(encoded,
                  example.is_text && options.window > 0 ? std::min(options.window, context) : context);
  });
  const std::int64_t count = store->extents.rows();
  if (count == 0) fail("{}: there is no example in it. {}", files.name(), kRemedy);
  detail::Checksum checksum;
  lines.for_each_piece(
      [&](const detail::TextFiles::Piece& piece) { checksum.add(detail::bytes_of(piece.text)); });
  checksum.add_text("");

  // The last of each run of this many validates. The pieces of a text stay together, however it is cut.
  const std::int64_t run = std::min(kValidationShare, store->records);
  return {source_of(
              store, [=](std::int64_t record) { return record % run != run - 1; }, checksum.hex()),
          source_of(
              store, [=](std::int64_t record) { return record % run == run - 1; },
              checksum.hex() + "+validation"),
          source_of(
              store, [](std::int64_t /*record*/) { return true; }, checksum.hex() + "+whole"),
          std::move(*vocabulary),
          store->marked.size() / count,
          chats};
}

}  // namespace shoal::data
