// Llama (Touvron and others, 2023), and the models that differ from it only in settings: Mistral, SmolLM2,
// Qwen2 and Qwen3. Its fields and options have the names of Hugging Face's files.

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "shoal/math.h"
#include "shoal/model_family.h"

namespace shoal::models {
namespace {

const std::vector<std::string> kModelTypes{"llama", "mistral", "qwen2", "qwen3"};

/// The angle per position of each pair of a head's features. `rope` is an object such as "rope_scaling".
std::vector<double> rotary_frequencies(const ModelConfig& rope, double theta, std::int64_t depth) {
  for (const char* key : {"rope_type", "type"}) rope.require(key, {"default", "linear", "llama3"});
  rope.require("partial_rotary_factor", {1.0});
  const std::string type = rope.get("rope_type", rope.get("type", std::string("default")));
  const auto positive = [&](const char* key) {
    if (!(rope.get(key, 0.0) > 0))
      rope.refuse(key, "this scaling needs a positive one. Download the file again.");
    return rope.get(key, 0.0);
  };
  std::vector<double> frequencies;
  for (std::int64_t pair = 0; pair < depth / 2; ++pair) {
    const double plain = std::pow(theta, -2.0 * static_cast<double>(pair) / static_cast<double>(depth));
    double kept = type == "default" ? 1 : 0;
    if (type == "llama3") {
      // Llama 3 slows the pairs that made few turns over its first context, and leaves the quick ones.
      const double turns = plain * positive("original_max_position_embeddings") / (2 * std::numbers::pi);
      const double few = positive("low_freq_factor");
      const double many = positive("high_freq_factor");
      kept = turns >= many ? 1 : turns <= few ? 0 : (turns - few) / (many - few);
    }
    frequencies.push_back(kept == 1 ? plain : plain * (kept + (1 - kept) / positive("factor")));
  }
  return frequencies;
}

/// What a Spec says, with the defaults of `transformers` for the options that it leaves out.
struct Variant {
  Variant(const Spec& spec, const ModelConfig& config)
      : type(config.get("model_type", kModelTypes.front())),
        key_heads(spec.kv_heads > 0 ? spec.kv_heads : spec.heads),
        depth(config.size("head_dim", type == "qwen3" ? 128 : spec.width / spec.heads)),
        // With 8/3 of the width, the three matrices of the gated MLP cost what GPT's two do.
        inner(spec.hidden.empty() ? (spec.width + 2) / 3 * 8 : spec.hidden.front()),
        epsilon(config.get("rms_norm_eps", 1e-6)),
        is_tied(config.get("tie_word_embeddings", false)),
        output_bias((type == "llama" || type == "qwen3") && config.get("attention_bias", false)),
        input_bias(output_bias || type == "qwen2"),
        mlp_bias(type == "llama" && config.get("mlp_bias", false)) {
    constexpr std::int64_t kDeepest = 4096;
    if (depth % 2 != 0 || depth > kDeepest)
      throw InvalidArgument(
          fmt::format("llama: a head has {} features. Make that an even number up to {}.", depth, kDeepest));
    const ModelConfig newer = config.part("rope_parameters");
    const ModelConfig older = config.part("rope_scaling");
    const ModelConfig& rope = older.values().empty() ? newer : older;
    const ModelConfig& with_theta = rope.has("rope_theta") ? rope : config;
    if (with_theta.get("rope_theta", 1.0) == 0)
      with_theta.refuse("rope_theta", "it has to be positive. Make it the model's.");
    frequencies = rotary_frequencies(rope, with_theta.get("rope_theta", 10'000.0), depth);
    if (const std::string key = "original_max_position_embeddings"; rope.has(key))
      config.require(key, {rope.values().at(key)});

    const bool is_qwen = type.starts_with("qwen");
    const bool slides = type == "mistral" || (is_qwen && config.get("use_sliding_window", false));
    const std::int64_t window =
        config.get("sliding_window", config.values().contains("sliding_window") ? 0 : std::int64_t{4096});
    const auto kinds = config.get("layer_types", std::vector<std::string>());
    if (std::ranges::count(kinds, "sliding_attention") + std::ranges::count(kinds, "full_attention") !=
        std::ssize(kinds))
      config.refuse("layer_types",
                    "Shoal has only full_attention and sliding_attention. Use a model with those.");
    for (std::int64_t layer = 0; layer < spec.layers; ++layer) {
      const bool is_chosen = layer < std::ssize(kinds)
                                 ? kinds[layer] == "sliding_attention"
                                 : !is_qwen || layer >= config.get("max_window_layers", std::int64_t{28});
      windows.push_back(slides && is_chosen ? window : 0);
    }
  }
  explicit Variant(const Spec& spec) : Variant(spec, ModelConfig(spec.options, "llama")) {}

  std::string type;
  std::int64_t key_heads, depth, inner;
  double epsilon;
  bool is_tied, output_bias, input_bias, mlp_bias;
  std::vector<double> frequencies;
  /// By layer: how many keys a query sees, or 0 for all.
  Shape windows;
};

/// Rotary positions (Su and others, 2021) turn each feature of a head's first half with one of its second.
struct Rotation {
  /// `positions` is [batch, time], or [1, time] for all.
  Rotation(const Array& positions, const std::vector<double>& frequencies) {
    const Array angles = reshape(astype(positions, DType::f32), {positions.shape(0), -1, 1, 1}) *
                         array(std::vector<float>(frequencies.begin(), frequencies.end()));
    cosines = cos(angles);
    sines = sin(angles);
  }

  /// `x` is [batch, time, heads, depth].
  Array operator()(const Array& x) const {
    const Arrays halves = split(x, 2, -1);
    return astype(
        concatenate({halves[0] * cosines - halves[1] * sines, halves[1] * cosines + halves[0] * sines}, -1),
        x.dtype());
  }

  Array cosines, sines;
};

struct GroupedAttention {
  nn::Dense q_proj, k_proj, v_proj, o_proj;
  /// Qwen3 normalises each head's queries and keys.
  std::optional<nn::RmsNorm> q_norm, k_norm;
  std::int64_t depth = 0, window = 0;
  SHOAL_FIELDS(q_proj, k_proj, v_proj, o_proj, q_norm, k_norm, depth, window)

  /// `attend(query, key, value)` has all as [batch, time, heads, depth].
  Array operator()(const Array& x, const Rotation& rotate, const auto& attend) const {
    const auto heads_of = [&](const nn::Dense& layer, const std::optional<nn::RmsNorm>& norm) {
      const Array heads = reshape(layer(x), {x.shape(0), x.shape(1), layer.weight.shape(1) / depth, depth});
      return norm ? (*norm)(heads) : heads;
    };
    const Array query = rotate(heads_of(q_proj, q_norm));
    const Array key = rotate(heads_of(k_proj, k_norm));
    return o_proj(
        reshape(attend(query, key, heads_of(v_proj, {})), {x.shape(0), x.shape(1), o_proj.weight.shape(0)}));
  }
};

struct GatedMlp {
  nn::Dense gate_proj, up_proj, down_proj;
  SHOAL_FIELDS(gate_proj, up_proj, down_proj)

  Array operator()(const Array& x) const {
    const Array gate = gate_proj(x);
    return down_proj(silu(gate) * up_proj(x));
  }
};

struct Llama {
  struct Layer {
    nn::RmsNorm input_layernorm;
    GroupedAttention self_attn;
    nn::RmsNorm post_attention_layernorm;
    GatedMlp mlp;
    SHOAL_FIELDS(input_layernorm, self_attn, post_attention_layernorm, mlp)

    Array operator()(const Array& x, const Rotation& rotate, const auto& attend) const {
      const Array y = x + self_attn(input_layernorm(x), rotate, attend);
      return y + mlp(post_attention_layernorm(y));
    }
  };

  nn::Embedding embed_tokens;
  std::vector<Layer> layers;
  nn::RmsNorm norm;
  /// Without it, the embedding is the output layer too.
  std::optional<nn::Embedding> lm_head;
  /// Of the weights of attention.
  double dropout = 0;
  std::vector<double> frequencies;
  SHOAL_FIELDS(embed_tokens, layers, norm, lm_head, dropout)

  /// Tokens [batch, time] to logits [batch, time, vocabulary].
  Array operator()(const Array& ids, nn::Pass& pass) const {
    const Rotation rotate(expand_dims(arange(ids.shape(1)), 0), frequencies);
    Array x = embed(ids);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      AttentionOptions options{.causal = true};
      if (const std::int64_t window = layers[i].self_attn.window; window > 0)
        options.window = {window - 1, 0};
      if (dropout > 0 && pass.is_training()) {
        options.dropout_rate = dropout;
        options.dropout_keys = pass.next_keys();
      }
      const auto attend = [&](const Array& query, const Array& key, const Array& value) {
        return attention(query, key, value, options);
      };
      x = run_block("layers", i, pass, [&] { return layers[i](x, rotate, attend); });
    }
    return logits(x);
  }

  /// The table may be stored in 16 bits.
  [[nodiscard]] Array embed(const Array& ids) const { return astype(embed_tokens(ids), norm.scale.dtype()); }
  [[nodiscard]] Array logits(const Array& x) const { return lm_head.value_or(embed_tokens).attend(norm(x)); }

  using Cache = std::vector<nn::KeyValueCache>;

  [[nodiscard]] Cache empty_cache(std::int64_t batch, std::int64_t capacity) const {
    Cache cache;
    for (const Layer& layer : layers) {
      const std::int64_t depth = layer.self_attn.depth;
      cache.push_back(
          nn::KeyValueCache::empty({batch, capacity, layer.self_attn.k_proj.weight.shape(1) / depth, depth}));
    }
    return cache;
  }

  Array extend(const Array& ids, const Array& positions, Cache& cache) const {
    const Rotation rotate(positions, frequencies);
    Array x = embed(ids);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      x = layers[i](x, rotate, [&](const Array& query, const Array& key, const Array& value) {
        return cache.at(i).attend(query, key, value, positions, layers[i].self_attn.window);
      });
    }
    return logits(last_in_time(x));
  }
};

void check_llama(const Spec& spec) {
  if (spec.hidden.size() > 1)
    throw InvalidArgument("llama: hidden has several widths. Give one, that of the MLP.");
  if (!spec.options.contains("head_dim") && spec.width % spec.heads != 0) {
    throw InvalidArgument(fmt::format(
        "llama: a width of {} does not split into {} heads. Make the width a multiple of the heads.",
        spec.width, spec.heads));
  }
  if (spec.heads % Variant(spec).key_heads != 0) {
    throw InvalidArgument(fmt::format(
        "llama: {} heads do not share {} heads of keys evenly. Make kv-heads a divisor of the heads.",
        spec.heads, spec.kv_heads));
  }
}

Network init_llama(Keys& keys, const Spec& spec) {
  const Variant variant(spec);
  const std::int64_t width = spec.width;
  constexpr double kDeviation = 0.02;
  // Each layer adds to the residual stream twice; this keeps the stream's scale independent of the depth.
  const double residual = kDeviation / std::sqrt(2 * static_cast<double>(spec.layers));
  const auto dense = [&](std::int64_t inputs, std::int64_t outputs, bool bias, double deviation) {
    return nn::Dense::init(keys.next(), inputs, outputs, {nn::normal(deviation), bias});
  };
  const auto table = [&] {
    return nn::Embedding::init(keys.next(), spec.outputs, width, nn::normal(kDeviation));
  };
  const auto norm = [&](std::int64_t features) { return nn::RmsNorm::init(features, variant.epsilon); };
  const auto head_norm = [&] {
    return variant.type == "qwen3" ? std::optional(norm(variant.depth)) : std::nullopt;
  };
  Llama llama{table(),      {},
              norm(width),  variant.is_tied ? std::nullopt : std::optional(table()),
              spec.dropout, variant.frequencies};
  const std::int64_t queries = spec.heads * variant.depth;
  const std::int64_t shared = variant.key_heads * variant.depth;
  for (const std::int64_t window : variant.windows) {
    llama.layers.push_back({norm(width),
                            {dense(width, queries, variant.input_bias, kDeviation),
                             dense(width, shared, variant.input_bias, kDeviation),
                             dense(width, shared, variant.input_bias, kDeviation),
                             dense(queries, width, variant.output_bias, residual), head_norm(), head_norm(),
                             variant.depth, window},
                            norm(width),
                            {dense(width, variant.inner, variant.mlp_bias, kDeviation),
                             dense(width, variant.inner, variant.mlp_bias, kDeviation),
                             dense(variant.inner, width, variant.mlp_bias, residual)}});
  }
  return Network::of(spec, llama);
}

TensorSplits split_llama(const Spec& spec) {
  TensorSplits splits;
  splits.vocabulary("model.embed_tokens");
  if (!Variant(spec).is_tied) splits.vocabulary("model.lm_head");
  for (const char* layer :
       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"})
    splits.columns(std::string("model.layers.*.") + layer);
  return splits.rows("model.layers.*.self_attn.o_proj").rows("model.layers.*.mlp.down_proj");
}

std::vector<std::pair<std::string, Preset>> llama_presets() {
  const Settings tied{{"tie_word_embeddings", true}};
  constexpr std::int64_t kSmolVocabulary = 49'152;
  return {{"llama-tiny",
           {{.layers = 4, .heads = 4, .width = 128, .context = 64, .options = tied},
            text_recipe(12, 2000, 1e-3, 0.99),
            1e-4}},
          {"llama-135m",
           {{.hidden = {1536},
             .layers = 30,
             .heads = 9,
             .width = 576,
             .context = 1024,
             .kv_heads = 3,
             .options = tied},
            text_recipe(8, 5000, 6e-4, 0.95),
            3e-5,
            kSmolVocabulary}}};
}

Spec read_llama(const ModelConfig& config) {
  config.require("hidden_act", {"silu", "swish"});
  config.require("partial_rotary_factor", {1.0});
  config.require("rope_interleaved", {false});
  const std::string type = config.get("model_type", std::string());
  Spec spec{.outputs = config.size("vocab_size"),
            .hidden = {config.size("intermediate_size")},
            .layers = config.size("num_hidden_layers"),
            .heads = config.size("num_attention_heads"),
            .width = config.size("hidden_size"),
            .context = config.size("max_position_embeddings", type == "llama" ? 2048 : 0),
            .dropout = config.get("attention_dropout", 0.0)};
  spec.kv_heads = config.size("num_key_value_heads", spec.heads);
  constexpr std::int64_t kMostLayers = 10'000;
  if (spec.layers > kMostLayers)
    config.refuse("num_hidden_layers", "no model has so many. Make it the model's.");
  const std::vector<std::string> kept{"model_type",          "head_dim",           "rms_norm_eps",
                                      "tie_word_embeddings", "attention_bias",     "mlp_bias",
                                      "sliding_window",      "use_sliding_window", "max_window_layers",
                                      "layer_types",         "rope_theta"};
  for (const auto& [key, value] : config.values()) {
    if (std::ranges::count(kept, key) > 0 || key.starts_with("rope_scaling.")) spec.options[key] = value;
  }
  // The older spelling of the rotary settings is the one that every version of `transformers` reads.
  const ModelConfig newer = config.part("rope_parameters");
  for (const auto& [key, value] :
       config.part("rope_scaling").values().empty() ? newer.values() : Settings()) {
    if (key.find('.') != std::string::npos)
      config.refuse("rope_parameters." + key, "Shoal's layers all turn alike. Use a model whose layers do.");
    spec.options[key == "rope_theta" ? key : "rope_scaling." + key] = value;
  }
  // This refuses what it cannot honour, and names the file.
  const Variant checked(spec, config);
  return spec;
}

Settings write_llama(const Spec& spec) {
  const Variant variant(spec);
  std::string name = variant.type;
  name.front() = static_cast<char>(std::toupper(name.front()));
  Settings config{{"model_type", variant.type},
                  {"architectures", std::vector{name + "ForCausalLM"}},
                  {"vocab_size", spec.outputs},
                  {"intermediate_size", variant.inner},
                  {"num_hidden_layers", spec.layers},
                  {"num_attention_heads", spec.heads},
                  {"num_key_value_heads", variant.key_heads},
                  {"hidden_size", spec.width},
                  {"max_position_embeddings", spec.context},
                  {"attention_dropout", spec.dropout},
                  {"hidden_act", "silu"}};
  config.insert(spec.options.begin(), spec.options.end());
  return config;
}

TensorNames llama_tensors(const Spec& spec) {
  return {.prefix = "model.",
          .renamings = {{"model.", ""}, {".table", ".weight"}, {".scale", ".weight"}},
          .has_outputs_first = true,
          // Older files hold each layer's frequencies.
          .ignored = {".rotary_emb.inv_freq"},
          .tied = {Variant(spec).is_tied ? "lm_head.weight" : "", "embed_tokens.weight"}};
}

const bool kLlama = register_family({
    .kind = "llama",
    .inputs = Inputs::tokens,
    .sizes = {"layers", "heads", "width", "hidden", "kv-heads"},
    .has_positions = true,
    .usual_window = 1024,
    .lora_layers = {"self_attn"},
    .presets = llama_presets(),
    .check = check_llama,
    .init = init_llama,
    .splits = split_llama,
    .hugging_face =
        {{.model_types = kModelTypes, .read = read_llama, .write = write_llama, .tensors = llama_tensors}},
});

}  // namespace
}  // namespace shoal::models
