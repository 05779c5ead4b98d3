#pragma once

// Training data as replayable sources: any worker can ask for any examples, at any time.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shoal/array.h"
#include "shoal/paths.h"
#include "shoal/tree.h"

namespace shoal::data {

using Indices = std::span<const std::int64_t>;
using Seeds = std::span<const std::uint64_t>;
/// Takes a line every few seconds while a reader is at work.
using ProgressLog = std::function<void(const std::string& line)>;

/// A numbered set of examples. Fill in the fields to serve data of your own.
template <class Batch>
struct Source {
  std::int64_t size = 0;
  /// The examples at `indices`, each in [0, size), along the first axis of every leaf. It gives the same
  /// values every time, and is called on several threads at once.
  std::function<Batch(Indices indices)> read{};
  /// Differs when the content does, so that a run refuses to resume on other data.
  std::string fingerprint{};
  /// For data on a disk: how many consecutive examples are cheap to read together. Training then shuffles the
  /// blocks, and the examples within a window of 256 of them. 0 shuffles all examples freely.
  std::int64_t block = 0;
  /// For random augmentation: if it is set, training steps call it in the place of `read`. Each example comes
  /// with a seed that follows from the run's seed, the step and its index, so the bits stay the same.
  std::function<Batch(Indices indices, Seeds seeds)> draw{};
};

}  // namespace shoal::data

namespace shoal::detail {
struct VocabularyContent;

data::Source<Arrays> array_source(const Arrays& leaves, const std::vector<std::string>& paths);

/// A tree like `tree` that does not keep its arrays alive.
template <class Tree>
Tree skeleton_of(Tree tree) {
  for_each_leaf(tree, [placeholder = Array(0)](Array& leaf) { leaf = placeholder; });
  return tree;
}
}  // namespace shoal::detail

namespace shoal::data {

/// A copy of a tree of arrays whose first axes all count the examples.
template <class Batch>
Source<Batch> from_arrays(const Batch& arrays) {
  Source<Arrays> flat = detail::array_source(tree_leaves(arrays), tree_paths(arrays));
  return {flat.size,
          [like = detail::skeleton_of(arrays), read = std::move(flat.read)](Indices indices) {
            return tree_unflatten(like, read(indices));
          },
          std::move(flat.fingerprint)};
}

/// Chooses the examples that validate, without knowing how many there are: one at random from each run of
/// 1 / share. So the share is exact, and data that is sorted by class keeps its proportions.
struct Holdout {
  /// From 0, for none, to below 1.
  double share = 0.2;
  std::uint64_t seed = 0;

  [[nodiscard]] bool validates(std::int64_t example) const;
};

/// What the file readers give.
struct Examples {
  /// u8 images [n, height, width, channels], i32 tokens [n, context], or f32 features [n, ...].
  Array inputs{};
  /// i32 classes [n], f32 values [n, 1], or the i32 tokens that follow the inputs [n, context]. No array for
  /// unlabelled data.
  Array targets{};
  /// False where a target is padding, or each target's f32 weight. No array when every target counts.
  Array mask{};
  SHOAL_FIELDS(inputs, targets, mask)
};

/// The examples of all `parts`, one part after another. Their arrays have to agree in type and shape.
Source<Examples> join(const std::vector<Source<Examples>>& parts);

/// Images from IDX files of bytes, plain or gzip.
struct Images {
  Source<Examples> examples;
  /// [height, width, channels].
  Shape shape;
  /// 0 for unlabelled images.
  std::int64_t classes = 0;
};

enum class Split : std::uint8_t { training, validation };

/// Reads one part of a folder with MNIST's file names. The t10k files validate; without them, the last
/// tenth of the training files does. Labels must be below `classes`; 0 takes the count from the labels.
Images read_idx_folder(const std::filesystem::path& folder, Split split, std::int64_t classes = 0);

/// Reads one file of images, with no labels.
Images read_idx_images(const std::filesystem::path& file);

/// One turn of a chat.
struct Message {
  /// "system", "user" or "assistant".
  std::string role;
  std::string content;
};

/// A chat as a model reads it.
struct ChatTokens {
  std::vector<std::int32_t> tokens;
  /// By token: whether the assistant says it, or it ends such a turn. All false in a chat that asks for one.
  std::vector<bool> is_answer;
};

/// The content of a tokenizer's files by their names, such as "tokenizer.json" and "tokenizer_config.json".
using TokenizerFiles = std::map<std::string, std::string>;

/// Turns text into tokens and back: one for each Unicode character, or byte pairs as a tokenizer.json of
/// Hugging Face's describes them. Copies are cheap.
class Vocabulary {
 public:
  /// The distinct characters of UTF-8 `text`, numbered by code point.
  explicit Vocabulary(std::string_view text);
  /// These three throw, naming it, for a setting that Shoal cannot honour. `name` is for errors.
  static Vocabulary from_files(TokenizerFiles files, std::string_view name = "tokenizer");
  static Vocabulary from_json(std::string_view json, std::string_view name = "tokenizer");
  /// From a folder with a tokenizer.json, or with vocab.json and merges.txt.
  static Vocabulary read(const std::filesystem::path& folder);

  [[nodiscard]] std::int64_t size() const;
  /// Each character once, in UTF-8. Constructing from it gives the same vocabulary. Empty for byte pairs.
  [[nodiscard]] std::string characters() const;
  /// As they came, and always with a tokenizer.json.
  [[nodiscard]] const TokenizerFiles& files() const;
  /// That tokenizer.json.
  [[nodiscard]] std::string to_json() const;

  /// The tokenizer's `eos_token`, or else "<|endoftext|>", if there is one.
  [[nodiscard]] std::optional<std::int32_t> end_of_text() const;
  /// The tokens at which generation stops: that one, the model's `eos_token_id`s, and the end of a chat's
  /// turn.
  [[nodiscard]] const std::vector<std::int32_t>& end_tokens() const;
  /// The same tokens, and after them "<|endoftext|>" if none ends a text. No text of characters encodes to
  /// it.
  [[nodiscard]] Vocabulary with_end_of_text() const;
  /// The same, and if there is no chat template, ChatML's with `end_of_text` as the end of a turn.
  [[nodiscard]] Vocabulary with_chat_template() const;

  /// With the tokens that the post-processor puts around a text. Throws, naming the character, the text's
  /// `name` and the line, if one is not in the vocabulary.
  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text, std::string_view name = "text") const;
  /// By the chat template. With `asks_for_answer`, the tokens end where the assistant's next turn begins. A
  /// special token that is typed in a message stays text. Throws unless the template is one that Shoal has.
  [[nodiscard]] ChatTokens encode_chat(const std::vector<Message>& messages, bool asks_for_answer,
                                       std::string_view name = "the chat") const;
  /// Bytes that make no character become U+FFFD. Some tokenizers put a space before a text, which is taken
  /// off again unless the tokens continue another text.
  [[nodiscard]] std::string decode(std::span<const std::int32_t> tokens, bool continues_text = false) const;

  /// For the library's own readers.
  [[nodiscard]] const detail::VocabularyContent& content() const { return *content_; }

 private:
  explicit Vocabulary(std::shared_ptr<const detail::VocabularyContent> content)
      : content_(std::move(content)) {}

  std::shared_ptr<const detail::VocabularyContent> content_;
};

struct TextOptions {
  /// Any name that iconv knows, for files without a byte-order mark. Default: UTF-8.
  std::string encoding{};
  ProgressLog progress{};
  /// For `read_completions`: a "text" is cut into examples of this many tokens. Default: 0, for the context.
  std::int64_t window = 0;
  /// For `read_completions`: pads every example to the longest of all, so that each batch has one shape.
  /// Default: false, which pads those that are read together to little more than the longest of them.
  bool pads_to_longest = false;
};

/// Files of text, plain or gzip, as tokens. A folder gives all files in it and below it. A byte-order mark is
/// dropped, and every kind of line end is read as "\n". `end_of_text`, or else a line end, comes between two
/// files. Beyond a few megabytes the tokens are in a scratch file, which copies and sources share.
class Text {
 public:
  /// The vocabulary is the files' own unless one is given.
  explicit Text(const Paths& files, std::optional<Vocabulary> vocabulary = {},
                const TextOptions& options = {});

  [[nodiscard]] const Vocabulary& vocabulary() const;
  /// In tokens.
  [[nodiscard]] std::int64_t size() const;

  /// One window of `context` tokens at every offset of the first nine tenths.
  [[nodiscard]] Source<Examples> training(std::int64_t context) const;
  /// Consecutive windows, the last one padded, in which each token of the last tenth is a target once.
  [[nodiscard]] Source<Examples> validation(std::int64_t context) const;
  /// The same for every token but the first.
  [[nodiscard]] Source<Examples> whole(std::int64_t context) const;

 private:
  struct Content;
  [[nodiscard]] Source<Examples> scored_from(std::int64_t first_target, std::int64_t context) const;

  std::shared_ptr<const Content> content_;
};

/// Chats, prompts with completions, or texts. Their masks leave only what the model is to say as targets.
struct Completions {
  /// Every tenth example validates, or the last of fewer than ten.
  Source<Examples> training, validation, whole;
  Vocabulary vocabulary;
  /// In tokens.
  std::int64_t mean_length = 0;
  /// How many of the examples are chats.
  std::int64_t chats = 0;
};

/// Reads JSON Lines or a JSON array, from files as for a Text. Each object has "messages", "prompt" and
/// "completion", "instruction" and "output", or "text". An example has to fit `context`, but a text is cut.
/// Unless a vocabulary is given, it is the files' own characters and `end_of_text`. Chats give a vocabulary
/// without a template that of `with_chat_template`.
Completions read_completions(const Paths& files, std::int64_t context,
                             std::optional<Vocabulary> vocabulary = {}, const TextOptions& options = {});

}  // namespace shoal::data
