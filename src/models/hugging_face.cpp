// Reading and writing the folders of Hugging Face's libraries, for any family that has a HuggingFaceFormat.

#include <algorithm>
#include <set>
#include <string>

#include "base/text.h"
#include "data/text/text_file.h"
#include "data/text/tokenizer_json.h"
#include "io/file.h"
#include "io/json.h"
#include "models/foreign_tensors.h"
#include "shoal/output_file.h"
#include "shoal/pretrained.h"
#include "shoal/weights.h"

namespace shoal::models {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::kModelConfigFile;
using detail::kModelWeightsFile;

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// Nothing tells an earlier export from a model that the user downloaded, so none is replaced.
constexpr OutputKind kExportKind{"the exported model"};

/// With the settings of a preprocessor_config.json under "preprocessor".
ModelConfig read_config(const fs::path& folder) {
  const auto read = [](const fs::path& file) {
    return ModelConfig::from_json(detail::read_text(file), file.string());
  };
  std::error_code ignored;
  if (!fs::exists(folder / kModelConfigFile, ignored) && fs::exists(folder / kAdapterConfigFile, ignored))
    fail("{} holds only an adapter. Pass the run that it came from, or a folder with the merged model.",
         folder.string());
  Settings values = read(folder / kModelConfigFile).values();
  if (const fs::path file = folder / "preprocessor_config.json"; fs::exists(file, ignored)) {
    const ModelConfig preprocessor = read(file);
    for (const auto& [key, value] : preprocessor.values()) values["preprocessor." + key] = value;
  }
  return {std::move(values), (folder / kModelConfigFile).string()};
}

const Family& family_in(const ModelConfig& config) {
  // `timm` has no model_type.
  const std::string key =
      config.has("architecture") && !config.has("model_type") ? "architecture" : "model_type";
  std::vector<std::string> known;
  for (const Family* family : families()) {
    if (!family->hugging_face) continue;
    const std::vector<std::string>& types = family->hugging_face->model_types;
    if (std::ranges::count(types, config.get(key, std::string())) > 0) return *family;
    known.insert(known.end(), types.begin(), types.end());
  }
  config.refuse(key, fmt::format("Shoal reads only {}. Import other models through PyTorch.",
                                 detail::join(known, std::identity())));
}

Spec spec_in(const ModelConfig& config, bool reads_text) {
  const Family& family = family_in(config);
  if ((family.inputs == Inputs::tokens) != reads_text)
    config.refuse("model_type", reads_text ? "that is no model of text. Use one that is."
                                           : "that is a model of text. Use one of images.");
  for (const auto& [key, value] : config.values()) {
    if ((key.starts_with("quantization_config.") || key.starts_with("auto_map.AutoModel")) && config.has(key))
      config.refuse(key, "Shoal has neither quantized weights nor a model's own code. Use the plain model.");
  }
  config.require("is_causal", {true});
  Spec spec = family.hugging_face.value().read(config);
  spec.kind = family.kind;
  return spec;
}

const HuggingFaceFormat& format_to_write(const Spec& spec) {
  const std::optional<HuggingFaceFormat>& format = find_family(spec.kind).hugging_face;
  if (!format || !format->write)
    fail("transformers has no language model of the kind {}. Keep it as a file of weights by name.",
         spec.kind);
  return *format;
}

/// As they came. A tokenizer without settings gets those that `transformers` needs.
data::TokenizerFiles tokenizer_files(const LanguageModel& model) {
  const data::Vocabulary& vocabulary = model.vocabulary;
  nlohmann::json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
                        {"model_input_names", {"input_ids", "attention_mask"}},
                        {"model_max_length", model.spec.context},
                        {"clean_up_tokenization_spaces", false}};
  if (const std::optional<std::int32_t> end = vocabulary.end_of_text())
    config["eos_token"] = vocabulary.decode(std::array{*end});
  data::TokenizerFiles files = vocabulary.files();
  files.emplace(detail::kTokenizerConfigFile, config.dump(2) + '\n');
  return files;
}

void write_folder(const fs::path& folder, const LanguageModel& model, const char* weights_file,
                  NamedArrays tensors, const char* config_file, const Settings& config) {
  const data::TokenizerFiles files = tokenizer_files(model);
  for (const char* name : {kModelConfigFile, kModelWeightsFile, kAdapterConfigFile, kAdapterWeightsFile})
    check_output(folder / name, kExportKind);
  for (const char* name : detail::kTokenizerFiles) check_output(folder / name, kExportKind);
  detail::create_folder(folder);
  save_weights(folder / weights_file, {std::move(tensors), {{"format", "pt"}}});
  for (const auto& [name, text] : files) write_output(folder / name, kExportKind, text);
  // Last, since it is what marks the folder as a model.
  write_output(folder / config_file, kExportKind, ModelConfig(config, config_file).to_json());
}

}  // namespace

bool holds_language_model(const fs::path& folder) {
  return family_in(read_config(folder)).inputs == Inputs::tokens;
}

LanguageModel load_pretrained(const fs::path& folder, const PretrainedOptions& options) {
  const Spec spec = spec_in(read_config(folder), /*reads_text=*/true);
  LanguageModel model{spec, detail::read_foreign_network(folder, spec, options.keeps_16_bits),
                      data::Vocabulary::read(folder)};
  if (model.vocabulary.size() > spec.outputs) {
    fail("{}: the tokenizer has {} tokens, but vocab_size is {}. Use the files of one model.",
         folder.string(), model.vocabulary.size(), spec.outputs);
  }
  return model;
}

ImageClassifier load_pretrained_classifier(const fs::path& folder) {
  const ModelConfig config = read_config(folder);
  const Spec spec = spec_in(config, /*reads_text=*/false);
  ImageClassifier model{spec, detail::read_foreign_network(folder, spec, /*keeps_16_bits=*/false),
                        find_family(spec.kind).hugging_face.value().fit(config),
                        config.get("label_names", std::vector<std::string>())};
  while (config.has("id2label." + std::to_string(model.labels.size())))
    model.labels.push_back(config.get("id2label." + std::to_string(model.labels.size()), std::string()));
  if (std::ssize(model.labels) != spec.outputs) model.labels.clear();
  return model;
}

void save_pretrained(const fs::path& folder, const LanguageModel& model) {
  const HuggingFaceFormat& format = format_to_write(model.spec);
  const TensorNames names = format.tensors(model.spec);
  NamedArrays tensors;
  std::set<DType> dtypes;
  for (const auto& [path, x] : tree_to_named(model.network.merged())) {
    tensors[detail::foreign_name(names, path)] = detail::foreign_layout(names, path, x);
    dtypes.insert(x.dtype());
  }
  Settings config = format.write(model.spec);
  // Loading merged weights in 16 bits would round away much of what the adapters learnt.
  config["torch_dtype"] = std::string(dtypes == std::set{DType::bf16}  ? "bfloat16"
                                      : dtypes == std::set{DType::f16} ? "float16"
                                                                       : "float32");
  const std::vector<std::int32_t>& ends = model.vocabulary.end_tokens();
  config["eos_token_id"] = ends.empty()       ? Setting(std::string())
                           : ends.size() == 1 ? Setting(std::int64_t{ends.front()})
                                              : Setting(Shape(ends.begin(), ends.end()));
  const std::vector<std::int32_t> around = model.vocabulary.encode("");
  config["bos_token_id"] = !around.empty() ? Setting(std::int64_t{around.front()})
                           : ends.empty()  ? Setting(std::string())
                                           : Setting(std::int64_t{ends.front()});
  write_folder(folder, model, kModelWeightsFile, std::move(tensors), kModelConfigFile, config);
}

void save_adapter(const fs::path& folder, const LanguageModel& model, const std::string& base) {
  const nn::LoraOptions& lora = model.spec.lora;
  if (lora.rank == 0) fail("the model has no adapters. Train it with --lora, or export it whole.");
  const TensorNames names = format_to_write(model.spec).tensors(model.spec);
  NamedArrays tensors;
  std::vector<std::string> modules;
  for (const auto& [path, x] : tree_to_named(model.network)) {
    if (!nn::is_lora_path(path)) continue;
    const std::string weight = detail::foreign_name(names, path.substr(0, path.rfind(".lora.")) + ".weight");
    const std::string module = weight.substr(0, weight.rfind('.'));
    tensors[fmt::format("base_model.model.{}.lora_{}.weight", module, path.ends_with('a') ? 'A' : 'B')] =
        transpose(x);
    if (path.ends_with('a')) modules.push_back(module);
  }
  write_folder(folder, model, kAdapterWeightsFile, std::move(tensors), kAdapterConfigFile,
               {{"peft_type", std::string("LORA")},
                {"task_type", std::string("CAUSAL_LM")},
                {"base_model_name_or_path", base},
                {"r", lora.rank},
                {"lora_alpha", lora.scale() * static_cast<double>(lora.rank)},
                {"target_modules", modules},
                {"fan_in_fan_out", !names.has_outputs_first},
                {"inference_mode", true}});
}

}  // namespace shoal::models
