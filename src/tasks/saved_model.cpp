#include "shoal/saved_model.h"

#include <algorithm>
#include <utility>

#include "shoal/deferred.h"
#include "shoal/random.h"
#include "tasks/model_set.h"
#include "tasks/traced_model.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

/// Below these, a shard's matrix products fall well short of the processor's rate.
constexpr std::int64_t kEfficientImages = 32;
constexpr std::int64_t kEfficientTokens = 256;
constexpr const char* kEmbeddingsKey = "embeddings";
constexpr const char* kTokenizerKey = "tokenizer";

/// The sizes, under their keys in the metadata.
const SettingsTable<models::Spec>& stored_sizes() {
  using models::Spec;
  static const auto kTable = SettingsTable<Spec>()
                                 .add("kind", "", &Spec::kind, "")
                                 .add("input", "", &Spec::input, "")
                                 .add("outputs", "", &Spec::outputs, "")
                                 .add("hidden", "", &Spec::hidden, "")
                                 .add("layers", "", &Spec::layers, "")
                                 .add("heads", "", &Spec::heads, "")
                                 .add("width", "", &Spec::width, "")
                                 .add("context", "", &Spec::context, "")
                                 .add("dropout", "", &Spec::dropout, "");
  return kTable;
}

bool is_hugging_face_folder(const fs::path& folder) {
  const auto holds = [&](const char* name) {
    std::error_code ignored;
    return fs::exists(folder / name, ignored);
  };
  return !holds("config.toml") && (holds("config.json") || holds("tokenizer.json") || holds("vocab.json"));
}

std::int64_t count_elements(const NamedArrays& arrays) {
  std::int64_t count = 0;
  for (const auto& [name, array] : arrays) count += array.size();
  return count;
}

}  // namespace

Metadata SavedModel::metadata() const {
  Metadata entries = data_notes;
  for (const auto& row : stored_sizes().rows()) entries[row.name] = to_string(row.get(spec));
  if (!spec.embeddings.empty()) entries[kEmbeddingsKey] = to_string(Setting(spec.embeddings));
  if (!vocabulary) return entries;
  if (std::string characters = vocabulary->characters(); !characters.empty() && !vocabulary->end_of_text()) {
    entries["vocabulary"] = std::move(characters);
  } else {
    entries[kTokenizerKey] = vocabulary->to_json();
  }
  return entries;
}

void SavedModel::initialize(std::uint64_t seed) {
  network = defer([&] { return models::Network::init(random::key(seed), spec); });
}

std::optional<data::Preparation> SavedModel::preparation() const {
  return data_notes.contains(kTableKey) ? table_kind().signature(*this, "").table : std::nullopt;
}

std::vector<std::string> SavedModel::labels() const {
  return spec.reads_text() ? std::vector<std::string>() : kind_of(*this).signature(*this, "").labels;
}

SavedModel SavedModel::load(const fs::path& path, const Log& log) {
  return load_one(ModelFolders({.folders = {path.string()}}).runs.front(), log);
}

SavedModel load_one(const fs::path& path, const Log& log) {
  std::error_code ignored;
  if (is_hugging_face_folder(path)) {
    models::LanguageModel foreign = models::load_pretrained(path);
    return {std::move(foreign.spec), std::move(foreign.vocabulary), std::move(foreign.network)};
  }
  const Weights weights = fs::is_regular_file(path, ignored) ? open_weights(path) : load_run(path, log);
  if (is_traced_model(weights)) return {.traced = read_traced_model(weights, path.string())};
  if (weights.metadata.contains("shoal.checkpoint")) {
    fail("{} is a checkpoint. Pass its run folder, which gives the newest one.", path.string());
  }
  const auto entry = [&](const std::string& key) {
    if (!weights.metadata.contains(key)) {
      fail(
          "{} is not a built-in model: its metadata has no \"{}\". Pass a run of `shoal train`, or a folder "
          "that save_model wrote.",
          path.string(), key);
    }
    return weights.metadata.at(key);
  };
  SavedModel model;
  for (const auto& row : stored_sizes().rows())
    row.set(model.spec, entry(row.name), path.string() + ": " + row.name);
  if (weights.metadata.contains(kEmbeddingsKey))
    parse_setting({entry(kEmbeddingsKey), path.string() + ": " + kEmbeddingsKey}, model.spec.embeddings);
  if (weights.metadata.contains(kTokenizerKey)) {
    model.vocabulary = data::Vocabulary::from_json(weights.metadata.at(kTokenizerKey), path.string());
  } else if (model.spec.reads_text()) {
    model.vocabulary.emplace(entry("vocabulary"));
  }
  for (const char* key : {kTableKey, kClassesKey, kHoldoutKey, kUnscoredKey, kInputTypeKey, kAllPromptsKey,
                          kTextKey, kWhiteLevelKey}) {
    if (weights.metadata.contains(key)) model.data_notes[key] = weights.metadata.at(key);
  }
  if (models::parameter_count(model.spec) != count_elements(weights.arrays) ||
      (model.vocabulary && model.vocabulary->size() != model.spec.outputs)) {
    fail("{}: the weights do not have the sizes that its metadata gives. Restore it from a copy.",
         path.string());
  }
  model.initialize(0);
  model.network = tree_from_named(model.network, weights.arrays);
  return model;
}

std::int64_t SavedModel::efficient_examples() const {
  return spec.reads_text() ? std::max<std::int64_t>(1, kEfficientTokens / sequence_length())
                           : kEfficientImages;
}

nn::Loss loss_of(models::Network& network, const data::Examples& batch, nn::Pass& pass) {
  const Array outputs = network(batch.inputs, pass);
  if (is_floating(batch.targets.dtype())) return nn::squared_error(outputs, batch.targets);
  if (!batch.mask.defined() || batch.mask.dtype() == DType::boolean)
    return nn::cross_entropy(outputs, batch.targets, batch.mask);
  // Class weights steer the loss alone: accuracy still counts every row once.
  nn::Loss loss = nn::cross_entropy(outputs, batch.targets);
  loss.sum = nn::cross_entropy(outputs, batch.targets, batch.mask).sum;
  return loss;
}

}  // namespace shoal::tasks
