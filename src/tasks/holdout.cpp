#include "tasks/holdout.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <utility>

#include <fmt/format.h>

namespace shoal::tasks {
namespace {

/// The note of unscored examples has an entry for each source, "FINGERPRINT,SIZE:DIGITS;". A digit stands for
/// four examples, the first in its lowest bit.
constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::size_t kBitsPerDigit = 4;

std::string note_prefix(const Source& validation) {
  return fmt::format("{},{}:", validation.fingerprint, validation.size);
}

std::optional<std::string> digits_after(const SavedModel& model, const std::string& prefix) {
  const auto note = model.data_notes.find(kUnscoredKey);
  if (note == model.data_notes.end() || note->second.find(prefix) == std::string::npos) return std::nullopt;
  const std::size_t start = note->second.find(prefix) + prefix.size();
  return note->second.substr(start, note->second.find(';', start) - start);
}

void log_notes(const TrainingData& data, const Log& log) {
  if (!data.description.empty()) log(data.description.substr(0, data.description.size() - 1));
}

Source all_examples(const EvaluateOptions& options, const SavedModel& reader, const Log& log) {
  const TrainingData all = kind_of(reader).read_parts(options, reader, {.share = 0}, log);
  log_notes(all, log);
  // Data that comes in two parts has its own idea of what validates.
  return all.validation.size > 0 ? all.validation : all.training;
}

Source without(const Source& source, const std::vector<bool>& left_out) {
  auto kept = std::make_shared<std::vector<std::int64_t>>();
  for (std::int64_t index = 0; index < source.size; ++index) {
    if (!left_out[index]) kept->push_back(index);
  }
  const auto read = [kept, whole = source.read](data::Indices indices) {
    std::vector<std::int64_t> chosen;
    for (const std::int64_t index : indices) chosen.push_back(kept->at(index));
    return whole(chosen);
  };
  return {std::ssize(*kept), read, fmt::format("{} cut to {}", source.fingerprint, kept->size())};
}

}  // namespace

bool has_pipe(const Paths& data) {
  std::error_code ignored;
  return std::ranges::any_of(
      data.entries, [&](const std::string& path) { return std::filesystem::is_other(path, ignored); });
}

bool names_same_data(const std::filesystem::path& run, const Paths& data) {
  const std::filesystem::path folder = run.filename() == "model.safetensors" ? run.parent_path() : run;
  std::error_code ignored;
  if (!std::filesystem::exists(folder / "config.toml", ignored)) return false;
  const Settings saved = read_settings(folder / "config.toml");
  Paths own;
  if (saved.contains("data")) parse_setting({saved.at("data"), "data"}, own);
  return std::ranges::equal(own.entries, data.entries,
                            [&](const std::string& theirs, const std::string& ours) {
                              return std::filesystem::equivalent(folder / theirs, ours, ignored);
                            });
}

std::optional<SavedHoldout> saved_holdout(const SavedModel& model) {
  const auto found = model.data_notes.find(kHoldoutKey);
  std::vector<std::string> fields;
  if (found != model.data_notes.end()) parse_setting({found->second, ""}, fields);
  if (fields.size() != 3) return std::nullopt;
  SavedHoldout saved{{}, fields[2]};
  parse_setting({fields[0], "the model's holdout"}, saved.holdout.share);
  parse_setting({fields[1], "the model's holdout"}, saved.holdout.seed);
  return saved;
}

data::Holdout holdout_of(const RunSettings& settings, const SavedModel& model) {
  const ReadingSettings& input = settings.reading;
  const std::optional<SavedHoldout> inherited = saved_holdout(model);
  data::Holdout holdout = inherited ? inherited->holdout : data::Holdout{.seed = settings.trainer.seed};
  holdout.seed = input.validation_seed.value_or(holdout.seed);
  if (!input.validation_data.empty()) holdout.share = 0;
  if (!input.validation_share) return holdout;
  if (!input.validation_data.empty())
    fail("--val-data and --val-share both choose what validates. Keep one.");
  holdout.share = *input.validation_share;
  if (holdout.share <= 0 || holdout.share >= 1)
    fail("--val-share is {}. Choose a fraction between 0 and 1, such as 0.2.", holdout.share);
  return holdout;
}

void accept_split(const TrainingData& data, const RunSettings& settings, bool held_out, SavedModel& model) {
  if (data.training.size == 0 || data.validation.size == 0) {
    fail(
        "{} is too small: {} would train, and {} validate. Add more, change --val-share, or pass --val-data.",
        settings.data.name(), count_of(data.training.size, "example"), data.validation.size);
  }
  const data::Holdout holdout = holdout_of(settings, model);
  model.data_notes.erase(kHoldoutKey);
  if (held_out)
    model.data_notes[kHoldoutKey] =
        fmt::format("{},{},{}", holdout.share, holdout.seed, data.validation.fingerprint);
}

void note_unscored(SavedModel& model, const Source& validation, const std::vector<bool>& unscored) {
  if (std::ranges::count(unscored, true) == 0) return;
  std::string note = note_prefix(validation);
  for (std::size_t first = 0; first < unscored.size(); first += kBitsPerDigit) {
    std::size_t digit = 0;
    for (std::size_t bit = 0; bit < kBitsPerDigit && first + bit < unscored.size(); ++bit)
      digit |= static_cast<std::size_t>(unscored[first + bit]) << bit;
    note += kHexDigits[digit];
  }
  model.data_notes[kUnscoredKey] += note + ';';
}

std::optional<std::vector<bool>> noted_unscored(const SavedModel& model, const Source& validation) {
  const std::optional<std::string> digits = digits_after(model, note_prefix(validation));
  if (!digits) return std::nullopt;
  std::vector<bool> unscored;
  for (const char digit : *digits) {
    for (std::size_t bit = 0; bit < kBitsPerDigit; ++bit)
      unscored.push_back((kHexDigits.find(digit) >> bit & 1U) != 0);
  }
  unscored.resize(validation.size);
  return unscored;
}

Source scored_part(const SavedModel& model, const Source& validation) {
  const std::optional<std::vector<bool>> unscored = noted_unscored(model, validation);
  return unscored ? without(validation, *unscored) : validation;
}

std::string split_of(const SavedModel& model) {
  const std::optional<SavedHoldout> saved = saved_holdout(model);
  const std::string split = saved ? fmt::format("{},{}", saved->holdout.share, saved->holdout.seed) : "";
  return split + ':' + digits_after(model, ":").value_or("");
}

Source held_out_or_all(const EvaluateOptions& options, const SavedModel& model, const Log& log) {
  return held_out_or_all(options, model, {&model}, log);
}

Source held_out_or_all(const EvaluateOptions& options, const SavedModel& reader,
                       const std::vector<const SavedModel*>& members, const Log& log) {
  const auto held_some_out = [](const SavedModel* member) { return saved_holdout(*member).has_value(); };
  if (options.whole) return all_examples(options, reader, log);
  if (std::ranges::none_of(members, held_some_out))
    return scored_part(reader, all_examples(options, reader, log));
  const bool is_read_once = has_pipe(options.data);
  if (is_read_once && members.size() > 1) {
    fail(
        "{} can be read only once, which cannot tell the rows that each member was trained on. Pass a file, "
        "or "
        "--whole to score all rows.",
        options.data.name());
  }
  const SavedModel* owner = nullptr;
  TrainingData parts;
  for (const SavedModel* member : members) {
    const std::optional<SavedHoldout> saved = saved_holdout(*member);
    if (!saved || (owner != nullptr && split_of(*member) == split_of(*owner))) continue;
    TrainingData own = kind_of(*member).read_parts(options, *member, saved->holdout, log);
    if (own.validation.fingerprint != saved->fingerprint) {
      if (!is_read_once) continue;
      log_notes(own, log);
      return data::join({own.training, own.validation});
    }
    if (owner != nullptr) {
      fail(
          "the members held out different examples of {}, so each would be scored on some that it was "
          "trained "
          "on. Score other data, train them with one --val-seed, or pass --whole.",
          options.data.name());
    }
    owner = member;
    parts = std::move(own);
  }
  if (owner == nullptr) return all_examples(options, reader, log);
  const std::optional<std::vector<bool>> unscored = noted_unscored(*owner, parts.validation);
  if (reader.data_notes != owner->data_notes)
    parts = kind_of(reader).read_parts(options, reader, saved_holdout(*owner).value().holdout, log);
  const Source scored = unscored ? without(parts.validation, *unscored) : parts.validation;
  log(fmt::format(
      "{}This is the data that the model was trained on, so only the {} that it held out are scored. --whole "
      "scores all.",
      parts.description, count_of(scored.size, "example")));
  return scored;
}

}  // namespace shoal::tasks
