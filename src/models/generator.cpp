// Generating tokens and texts with a Decoder.

#include <algorithm>
#include <map>
#include <utility>

#include "base/fail.h"
#include "data/text/tokenizer_json.h"
#include "models/decoder.h"
#include "shoal/generation.h"

namespace shoal::models {
namespace {

using detail::Decoder;
using detail::fail;
using End = TextUpdate::End;

/// What a folder's generation_config.json asks for.
struct UsualSettings {
  explicit UsualSettings(const data::Vocabulary& vocabulary) {
    const auto file = vocabulary.files().find(detail::kGenerationConfigFile);
    if (file == vocabulary.files().end()) return;
    const ModelConfig config = ModelConfig::from_json(file->second, file->first);
    sampling.temperature =
        config.get("do_sample", true) ? config.get("temperature", sampling.temperature) : 0;
    sampling.top_k = config.get("top_k", sampling.top_k);
    sampling.top_p = config.get("top_p", sampling.top_p);
    sampling.repetition_penalty = config.get("repetition_penalty", sampling.repetition_penalty);
    stop = config.get("stop_strings", Paths()).entries;
    // Each with the value under which it does nothing.
    for (const auto& [key, idle] : std::map<std::string, std::string>{{"num_beams", "1"},
                                                                      {"typical_p", "1"},
                                                                      {"guidance_scale", "1"},
                                                                      {"no_repeat_ngram_size", "0"},
                                                                      {"min_p", "0"},
                                                                      {"min_length", "0"},
                                                                      {"min_new_tokens", "0"},
                                                                      {"epsilon_cutoff", "0"},
                                                                      {"eta_cutoff", "0"},
                                                                      {"penalty_alpha", "0"},
                                                                      {"suppress_tokens", ""},
                                                                      {"begin_suppress_tokens", ""},
                                                                      {"bad_words_ids", ""},
                                                                      {"sequence_bias", ""},
                                                                      {"forced_bos_token_id", ""},
                                                                      {"forced_eos_token_id", ""}}) {
      if (config.has(key) && to_string(config.values().at(key)) != idle &&
          to_string(config.values().at(key)) != idle + ".0")
        config.refuse(key, "Shoal cannot draw tokens that way. Remove it from the file.");
    }
  }

  SamplingOptions sampling;
  std::vector<std::string> stop;
};

/// Turns one text's tokens into characters, and finds its end.
class TextStream {
 public:
  TextStream(const TextRequest& request, std::int64_t id, std::int64_t prompt_tokens, std::int64_t length)
      : stop_(request.stop),
        length_(length),
        continues_(request.messages.empty() && !request.prompt.empty()),
        update_{.id = id, .prompt_tokens = prompt_tokens} {}

  [[nodiscard]] bool wants_tokens() const { return length_ > 0; }

  TextUpdate add(std::optional<std::int32_t> token, const data::Vocabulary& vocabulary) {
    if (!token) return finish(End::diverged);
    const bool is_end = std::ranges::count(vocabulary.end_tokens(), *token) > 0;
    if (!is_end) held_.push_back(*token);
    const bool is_last = is_end || ++update_.new_tokens == length_;
    // A token may end within a character.
    constexpr std::size_t kMostHeld = 32;
    if (const std::string text = vocabulary.decode(held_, continues_);
        is_last || !text.ends_with("\uFFFD") || held_.size() == kMostHeld) {
      unsent_ += text;
      held_.clear();
      continues_ = true;
    }
    std::size_t cut = std::string::npos;
    for (const std::string& stop : stop_) cut = std::min(cut, unsent_.find(stop));
    unsent_.resize(std::min(cut, unsent_.size()));
    if (is_end || cut != std::string::npos) return finish(End::stop);
    return is_last ? finish(End::length) : send(clear_of_stops());
  }

  TextUpdate finish(End end) {
    update_.end = end;
    return send(unsent_.size());
  }

 private:
  /// How many unsent bytes cannot be the start of a stop.
  [[nodiscard]] std::size_t clear_of_stops() const {
    std::size_t count = 0;
    const auto may_start_here = [&](std::string_view stop) {
      return stop.starts_with(std::string_view(unsent_).substr(count));
    };
    while (count < unsent_.size() && std::ranges::none_of(stop_, may_start_here)) ++count;
    return count;
  }

  TextUpdate send(std::size_t bytes) {
    update_.text = unsent_.substr(0, bytes);
    unsent_.erase(0, bytes);
    return update_;
  }

  std::vector<std::string> stop_;
  std::int64_t length_;
  bool continues_;
  TextUpdate update_;
  Decoder::Tokens held_;
  std::string unsent_;
};

}  // namespace

class Generator::State : public Decoder {
 public:
  using Decoder::Decoder;
};

Generator::Generator(const Network& network, const std::vector<std::int32_t>& prompt,
                     const SamplingOptions& options, const std::vector<Device>& devices)
    : state_(std::make_unique<State>(network, network.architecture().spec().outputs, devices)) {
  state_->add(prompt, options);
}
Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

std::int32_t Generator::next() {
  std::vector<Decoder::Drawn> drawn;
  while (drawn.empty()) drawn = state_->step();
  TextUpdate{.end = drawn.front().token ? End::not_yet : End::diverged}.check();
  return drawn.front().token.value();
}

std::size_t Generator::compile_count() const { return state_->compile_count(); }

void TextUpdate::check() const {
  if (end == End::diverged) throw Diverged("generate: the model's logits are not finite. Use other weights.");
}

class TextGenerator::State {
 public:
  State(const LanguageModel& model, const std::vector<Device>& devices)
      : vocabulary_(model.vocabulary),
        usual_(vocabulary_),
        context_(find_family(model.spec.kind).has_positions ? std::optional(model.spec.context)
                                                            : std::nullopt),
        decoder_(model.network, std::min(vocabulary_.size(), model.spec.outputs), devices) {}

  std::int64_t add(TextRequest request) {
    request.stop.insert(request.stop.end(), usual_.stop.begin(), usual_.stop.end());
    if (std::ranges::count(request.stop, "") > 0)
      fail("generate: a stop is empty. Give a text, or leave it out.");
    Decoder::Tokens prompt = request.messages.empty()
                                 ? vocabulary_.encode(request.prompt, "the prompt")
                                 : vocabulary_.encode_chat(request.messages, /*asks_for_answer=*/true).tokens;
    // The first character by code point is the line end or the space, where the text has one.
    if (prompt.empty()) prompt.push_back(vocabulary_.end_of_text().value_or(0));
    const std::int64_t given = std::ssize(prompt);
    if (request.needs_whole_prompt && given > context_.value_or(given))
      fail("the prompt has {} tokens, and the model's context is {}. Shorten it.", given, context_.value());
    // The last token is drawn, and never read.
    const std::int64_t length = request.ends_with_context && context_
                                    ? std::min(request.length, *context_ - given + 1)
                                    : request.length;
    const std::int64_t id = decoder_.add(
        std::move(prompt),
        {.seed = request.seed,
         .temperature = request.temperature.value_or(usual_.sampling.temperature),
         .top_k = request.top_k.value_or(usual_.sampling.top_k),
         .top_p = request.top_p.value_or(usual_.sampling.top_p),
         .repetition_penalty = request.repetition_penalty.value_or(usual_.sampling.repetition_penalty),
         .presence_penalty = request.presence_penalty,
         .frequency_penalty = request.frequency_penalty});
    streams_.emplace(id, TextStream(request, id, given, length));
    return id;
  }

  void remove(std::int64_t id) {
    decoder_.remove(id);
    streams_.erase(id);
  }

  std::vector<TextUpdate> step() {
    std::vector<TextUpdate> updates;
    for (auto& [id, stream] : streams_) {
      if (stream.wants_tokens()) continue;
      updates.push_back(stream.finish(End::length));
      decoder_.remove(id);
    }
    for (const auto& [id, token] : decoder_.step())
      updates.push_back(streams_.at(id).add(token, vocabulary_));
    for (const TextUpdate& update : updates) {
      if (update.end != End::not_yet) remove(update.id);
    }
    return updates;
  }

 private:
  data::Vocabulary vocabulary_;
  UsualSettings usual_;
  /// Nothing for a model that reads any length.
  std::optional<std::int64_t> context_;
  Decoder decoder_;
  std::map<std::int64_t, TextStream> streams_;
};

TextGenerator::TextGenerator(const LanguageModel& model, const std::vector<Device>& devices)
    : state_(std::make_unique<State>(model, devices)) {}
TextGenerator::TextGenerator(TextGenerator&& other) noexcept = default;
TextGenerator& TextGenerator::operator=(TextGenerator&& other) noexcept = default;
TextGenerator::~TextGenerator() = default;

std::int64_t TextGenerator::add(const TextRequest& request) { return state_->add(request); }
void TextGenerator::remove(std::int64_t id) { state_->remove(id); }
std::vector<TextUpdate> TextGenerator::step() { return state_->step(); }

std::int64_t continue_text(const LanguageModel& model, const TextRequest& request,
                           const std::function<void(const std::string&)>& take,
                           const std::vector<Device>& devices) {
  TextGenerator generator(model, devices);
  generator.add(request);
  for (TextUpdate update;;) {
    const std::vector<TextUpdate> updates = generator.step();
    update = updates.empty() ? TextUpdate() : updates.front();
    update.check();
    take(update.text);
    if (update.end != End::not_yet) return update.new_tokens;
  }
}

}  // namespace shoal::models
