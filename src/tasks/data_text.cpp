// Text for the tasks.

#include <algorithm>
#include <filesystem>

#include "io/input_files.h"
#include "shoal/model_family.h"
#include "tasks/holdout.h"
#include "tasks/model_set.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

bool holds_completions(const Paths& paths) {
  std::vector<fs::path> files =
      detail::list_files(paths, [](const fs::path& folder) { return detail::files_below(folder); });
  if (!files.empty() && fs::is_directory(paths.entries.front()) &&
      (data::is_image_file(files.front()) ||
       files.front().filename().string().find("-ubyte") != std::string::npos)) {
    fail("{} is a folder of images, and this model learns from text. Pass a text, or use mlp or cnn.",
         paths.name());
  }
  const auto texts = std::ranges::stable_partition(files, [](const fs::path& file) {
    return has_extension(file.string(),
                         {".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz", ".json", ".json.gz"});
  });
  if (texts.begin() != files.begin() && !texts.empty()) {
    fail("{} has prompts, and {} is a text. Name files of one kind, as in --data 'folder/*.jsonl'.",
         files.front().string(), texts.front().string());
  }
  return texts.empty();
}

/// A plan for a mesh or for limited memory is made for one shape.
bool needs_one_shape(const RunSettings& settings) {
  return settings.trainer.mesh.splits_state() || settings.plans_mesh ||
         std::ranges::any_of(settings.trainer.devices,
                             [](const Device& device) { return device.memory().limit > 0; });
}

class TextKind final : public DataKind {
  TrainingData read_training(const RunSettings& settings, SavedModel& model) const override {
    if (settings.classes != 0) fail("--classes is for images: a text has one per character. Leave it out.");
    const bool has_prompts = holds_completions(settings.data);
    const Paths& other = settings.reading.validation_data;
    if (!other.empty() && holds_completions(other) != has_prompts)
      fail("of --data and --val-data, one is a text and one has prompts. Pass two files of one kind.");
    const bool is_of_release = settings.earlier && !settings.earlier->contains(kTextKey);
    const data::TextOptions options{.encoding = settings.reading.table.spelling.encoding,
                                    .progress = settings.trainer.log,
                                    .pads_to_longest = needs_one_shape(settings) || is_of_release};
    if (has_prompts && is_of_release && settings.earlier->contains("vocabulary")) {
      model.vocabulary.emplace(settings.earlier->at("vocabulary"));
    } else if (has_prompts && model.vocabulary && !model.vocabulary->characters().empty()) {
      model.vocabulary = model.vocabulary->with_end_of_text();
    }
    model.data_notes.erase(kAllPromptsKey);
    TrainingData data =
        has_prompts ? read_prompts(settings, options, model) : read_text(settings, options, model);
    model.spec.outputs = std::max(model.spec.outputs, model.vocabulary.value().size());
    if (is_of_release) model.data_notes.erase(kTextKey);
    return data;
  }

  static TrainingData read_prompts(const RunSettings& settings, const data::TextOptions& options,
                                   SavedModel& model) {
    const Paths& other = settings.reading.validation_data;
    const data::Completions lines =
        data::read_completions(settings.data, model.sequence_length(), model.vocabulary, options);
    if (lines.training.size == 0 && other.empty())
      fail("{} has one example, which would validate. Add more.", settings.data.name());
    model.vocabulary = lines.vocabulary;
    model.data_notes[kTextKey] = lines.validation.fingerprint;
    const std::string prompts =
        fmt::format("{} of {} on average; ",
                    count_of(lines.whole.size, lines.chats == lines.whole.size ? "chat" : "example"),
                    count_of(lines.mean_length, model.token_noun()));
    TrainingData data{lines.training, lines.validation, prompts + "every tenth validates."};
    if (!other.empty()) {
      model.data_notes[kAllPromptsKey] = "true";
      data = {lines.whole,
              data::read_completions(other, model.sequence_length(), model.vocabulary, options).whole,
              prompts + other.name() + " validates."};
    }
    model.window = lines.mean_length;
    return data;
  }

  static TrainingData read_text(const RunSettings& settings, const data::TextOptions& options,
                                SavedModel& model) {
    const Paths& other = settings.reading.validation_data;
    const std::int64_t length = model.sequence_length();
    const data::Text text(settings.data, model.vocabulary, options);
    model.vocabulary = text.vocabulary();
    model.data_notes[kTextKey] = text.validation(length).fingerprint;
    return {
        text.training(length),
        other.empty() ? text.validation(length) : data::Text(other, model.vocabulary, options).whole(length),
        fmt::format("{}, from a vocabulary of {}; the last tenth {}.",
                    count_of(text.size(), model.token_noun()), text.vocabulary().size(),
                    other.empty() ? "validates" : "is held out, and " + other.name() + " validates"),
        length};
  }

  [[nodiscard]] TrainingData read_parts(const EvaluateOptions& options, const SavedModel& model,
                                        const data::Holdout& /*holdout*/, const Log& log) const override {
    const std::int64_t usual = models::find_family(model.spec.kind).usual_window;
    const std::int64_t window = usual > 0 ? std::min(usual, model.spec.context) : model.spec.context;
    const data::TextOptions reading{options.spelling.encoding, log, window};
    const auto choose = [&](const Source& held_out, const Source& whole) -> TrainingData {
      // Weights of release 0.1.0 do not know their text, so the path in their run's settings has to tell.
      const bool is_trained_on =
          model.data_notes.contains(kTextKey)
              ? model.data_notes.at(kTextKey) == held_out.fingerprint
              : names_same_data(ModelFolders(options.models).runs.front(), options.data);
      if (options.whole || !is_trained_on || model.data_notes.contains(kAllPromptsKey))
        return {{}, whole, ""};
      return {{},
              held_out,
              "This is the data that the model was trained on, so only the tenth that it held out is scored. "
              "--whole scores all.\n"};
    };
    if (holds_completions(options.data)) {
      const data::Completions lines =
          data::read_completions(options.data, model.spec.context, model.vocabulary, reading);
      return choose(lines.validation, lines.whole);
    }
    const data::Text text(options.data, model.vocabulary, reading);
    return choose(text.validation(window), text.whole(window));
  }

  [[nodiscard]] serve::Signature signature(const SavedModel& /*model*/,
                                           const std::string& name) const override {
    fail(
        "{} is a model of text. Use `shoal generate`, or `shoal eval` or `shoal serve` on it alone, on this "
        "host.",
        name);
  }

  void predict(const PredictOptions& /*options*/, const SavedModel& /*model*/, Predictor& /*predictor*/,
               const Observer& /*observer*/) const override {
    fail("a model of text predicts no rows. Use `shoal generate`.");
  }
};

}  // namespace

const DataKind& text_kind() {
  static const TextKind kind;
  return kind;
}

}  // namespace shoal::tasks
