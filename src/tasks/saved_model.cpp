#include "shoal/saved_model.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"
#include "io/json.h"
#include "shoal/deferred.h"
#include "shoal/model_config.h"
#include "shoal/random.h"
#include "tasks/base_model.h"
#include "tasks/model_set.h"
#include "tasks/traced_model.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

/// Below these, a shard's matrix products fall well short of the processor's rate.
constexpr std::int64_t kEfficientImages = 32;
constexpr std::int64_t kEfficientTokens = 256;
constexpr const char* kOptionsKey = "options";
constexpr const char* kTokenizerKey = "tokenizer";
/// The other files of the tokenizer, as a JSON object.
constexpr const char* kTokenizerFilesKey = "tokenizer_files";
constexpr const char* kTokenizerFile = "tokenizer.json";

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

/// Those that are stored only if a model has them.
const SettingsTable<models::Spec>& optional_sizes() {
  using models::Spec;
  static const auto kTable = SettingsTable<Spec>()
                                 .add("embeddings", "", &Spec::embeddings, "")
                                 .add("kv_heads", "", &Spec::kv_heads, "")
                                 .include(SettingsTable<nn::LoraOptions>()
                                              .add("lora", "", &nn::LoraOptions::rank, "")
                                              .add("lora_alpha", "", &nn::LoraOptions::alpha, "")
                                              .add("lora_layers", "", &nn::LoraOptions::layers, ""),
                                          &Spec::lora);
  return kTable;
}

bool is_hugging_face_folder(const fs::path& folder) {
  const auto holds = [&](const char* name) {
    std::error_code ignored;
    return fs::exists(folder / name, ignored);
  };
  return !holds("config.toml") && (holds("config.json") || holds("tokenizer.json") || holds("vocab.json") ||
                                   holds("adapter_config.json"));
}

std::int64_t count_elements(const NamedArrays& arrays) {
  std::int64_t count = 0;
  for (const auto& [name, array] : arrays) count += array.size();
  return count;
}

/// Throws if a key is missing that every built-in model has.
const std::string& entry_of(const Metadata& metadata, const std::string& key, const fs::path& path) {
  if (!metadata.contains(key)) {
    fail(
        "{} is not a built-in model: its metadata has no \"{}\". Pass a run of `shoal train`, or a folder "
        "that save_model wrote.",
        path.string(), key);
  }
  return metadata.at(key);
}

models::Spec spec_in(const Metadata& metadata, const fs::path& path) {
  models::Spec spec;
  for (const auto& row : stored_sizes().rows())
    row.set(spec, entry_of(metadata, row.name, path), path.string() + ": " + row.name);
  for (const auto& row : optional_sizes().rows()) {
    if (metadata.contains(row.name)) row.set(spec, metadata.at(row.name), path.string() + ": " + row.name);
  }
  if (metadata.contains(kOptionsKey))
    spec.options = models::ModelConfig::from_json(metadata.at(kOptionsKey), path.string()).values();
  return spec;
}

/// A model with adapters has the tokens of its `base`.
data::Vocabulary vocabulary_in(const Metadata& metadata, const fs::path& path,
                               const std::optional<data::Vocabulary>& base) {
  if (!base && !metadata.contains(kTokenizerKey))
    return data::Vocabulary(entry_of(metadata, "vocabulary", path));
  data::TokenizerFiles files{{kTokenizerFile, base ? base->to_json() : metadata.at(kTokenizerKey)}};
  if (metadata.contains(kTokenizerFilesKey)) {
    const nlohmann::json others =
        detail::parse_object(metadata.at(kTokenizerFilesKey), path.string(), "Restore it from a copy.");
    for (const auto& [name, text] : others.items())
      files.emplace(name, text.is_string() ? text.get<std::string>() : "");
  }
  return base && base->files() == files ? *base
                                        : data::Vocabulary::from_files(std::move(files), path.string());
}

/// `like` with `weights`, of which the matrices may have 16 bits.
models::Network with_weights(const models::Network& like, const NamedArrays& weights) {
  Arrays leaves = tree_leaves(like);
  const std::vector<std::string> paths = tree_paths(like);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const auto stored = weights.find(paths[i]);
    if (stored != weights.end() && stored->second.ndim() == 2 && detail::is_half(stored->second.dtype()))
      leaves[i] = deferred_astype(leaves[i], stored->second.dtype());
  }
  return tree_from_named(tree_unflatten(like, std::move(leaves)), weights);
}

SavedModel load_foreign(const fs::path& folder) {
  if (!models::holds_language_model(folder))
    return saved_model_of(models::load_pretrained_classifier(folder));
  models::LanguageModel foreign = models::load_pretrained(folder, {.keeps_16_bits = true});
  return {std::move(foreign.spec), std::move(foreign.vocabulary), std::move(foreign.network)};
}

}  // namespace

Metadata SavedModel::metadata() const {
  Metadata entries = data_notes;
  for (const auto& row : stored_sizes().rows()) entries[row.name] = to_string(row.get(spec));
  for (const auto& row : optional_sizes().rows()) {
    if (row.get(spec) != row.get({})) entries[row.name] = to_string(row.get(spec));
  }
  if (!spec.options.empty()) entries[kOptionsKey] = models::ModelConfig(spec.options, "").to_json();
  if (!base_checksum.empty()) entries[kBaseChecksumKey] = base_checksum;
  if (!vocabulary) return entries;
  data::TokenizerFiles others = vocabulary->files();
  others.erase(kTokenizerFile);
  if (!others.empty()) entries[kTokenizerFilesKey] = nlohmann::json(others).dump();
  if (!base_checksum.empty()) return entries;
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
  SavedModel model = load_named(path, log);
  model.network =
      tree_map([](const Array& x) { return detail::is_half(x.dtype()) ? deferred_astype(x, DType::f32) : x; },
               model.network);
  return model;
}

SavedModel load_named(const fs::path& path, const Log& log) {
  return load_one(ModelFolders({.folders = {path.string()}}).runs.front(), log);
}

SavedModel load_one(const fs::path& path, const Log& log, const Loading& loading) {
  std::error_code ignored;
  if (is_hugging_face_folder(path)) return load_foreign(path);
  Weights weights = fs::is_regular_file(path, ignored) ? open_weights(path) : load_run(path, log);
  if (is_traced_model(weights)) return {.traced = read_traced_model(weights, path.string())};
  const Metadata& metadata = weights.metadata;
  if (metadata.contains("shoal.checkpoint"))
    fail("{} is a checkpoint. Pass its run folder, which gives the newest one.", path.string());
  SavedModel model{spec_in(metadata, path)};
  if (metadata.contains(kBaseChecksumKey)) {
    if (!loading.allows_adapters)
      fail("{} holds only adapters, and is named as a base. Name the whole model.", path.string());
    model.base_checksum = metadata.at(kBaseChecksumKey);
    const SavedModel base = load_base(path, model.base_checksum, log, loading.base);
    model.base = base.base;
    model.vocabulary = base.vocabulary;
    weights.arrays.merge(tree_to_named(base.network));
  }
  if (metadata.contains(kTokenizerKey) || model.spec.reads_text())
    model.vocabulary = vocabulary_in(metadata, path, model.vocabulary);
  for (const char* key : {kTableKey, kClassesKey, kHoldoutKey, kUnscoredKey, kInputTypeKey, kAllPromptsKey,
                          kTextKey, kWhiteLevelKey, kImageFitKey}) {
    if (metadata.contains(key)) model.data_notes[key] = metadata.at(key);
  }
  if (models::parameter_count(model.spec) != count_elements(weights.arrays) ||
      (model.vocabulary && model.vocabulary->size() > model.spec.outputs)) {
    fail("{}: the weights do not have the sizes that its metadata gives. Restore it from a copy.",
         path.string());
  }
  model.initialize(0);
  model.network = with_weights(model.network, weights.arrays);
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
