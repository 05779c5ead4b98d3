// GPT-2 (Radford and others, 2019), whose output layer is its token embedding.

#include <cmath>

#include <fmt/core.h>

#include "shoal/math.h"
#include "shoal/model_family.h"
#include "shoal/pretrained.h"

namespace shoal::models {
namespace {

struct Gpt {
  struct Block {
    nn::LayerNorm attention_norm;
    nn::MultiHeadAttention attention;
    nn::LayerNorm mlp_norm;
    nn::Dense expand, contract;
    SHOAL_FIELDS(attention_norm, attention, mlp_norm, expand, contract)

    [[nodiscard]] Array feed_forward(const Array& x) const { return contract(gelu(expand(mlp_norm(x)))); }
  };

  nn::Embedding tokens, positions;
  std::vector<Block> blocks;
  nn::LayerNorm norm;
  /// Applied to the embeddings and to what each block adds to them.
  nn::Dropout dropout{};
  SHOAL_FIELDS(tokens, positions, blocks, norm, dropout)

  /// Tokens [batch, time] to logits [batch, time, vocabulary]. `time` is at most the context.
  Array operator()(const Array& ids, nn::Pass& pass) const {
    const std::int64_t context = positions.table.shape(0);
    if (ids.shape(1) > context) {
      throw InvalidArgument(
          fmt::format("gpt: the sequences have {} tokens, but the context is {}. Cut them to that length.",
                      ids.shape(1), context));
    }
    Array x = dropout(embed(ids) + slice_in_dim(positions.table, 0, ids.shape(1)), pass);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Block& block = blocks[i];
      x = run_block("blocks", i, pass, [&] {
        const Array y = x + dropout(block.attention(block.attention_norm(x), {.causal = true}), pass);
        return y + dropout(block.feed_forward(y), pass);
      });
    }
    return tokens.attend(norm(x));
  }

  /// The table may be stored in 16 bits.
  [[nodiscard]] Array embed(const Array& ids) const { return astype(tokens(ids), norm.scale.dtype()); }

  using Cache = std::vector<nn::KeyValueCache>;

  [[nodiscard]] Cache empty_cache(std::int64_t batch, std::int64_t capacity) const {
    Cache cache;
    for (const Block& block : blocks) cache.push_back(block.attention.empty_cache(batch, capacity));
    return cache;
  }

  Array extend(const Array& ids, const Array& places, Cache& cache) const {
    Array x = embed(ids) + positions(places);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      x = x + blocks[i].attention.extend(blocks[i].attention_norm(x), places, cache.at(i));
      x = x + blocks[i].feed_forward(x);
    }
    return tokens.attend(norm(last_in_time(x)));
  }
};

void check_gpt(const Spec& spec) {
  if (spec.width % spec.heads != 0) {
    throw InvalidArgument(fmt::format(
        "gpt: a width of {} does not split into {} heads. Make the width a multiple of the heads.",
        spec.width, spec.heads));
  }
}

Network init_gpt(Keys& keys, const Spec& spec) {
  const std::int64_t width = spec.width;
  const nn::WeightOptions small{.initializer = nn::normal(0.02)};
  // Each block adds to the residual stream twice; this keeps the stream's scale independent of the depth.
  const double residual_scale = 1 / std::sqrt(2 * static_cast<double>(spec.layers));
  Gpt gpt{.tokens = nn::Embedding::init(keys.next(), spec.outputs, width, small.initializer),
          .positions = nn::Embedding::init(keys.next(), spec.context, width, small.initializer),
          .blocks = {},
          .norm = nn::LayerNorm::init(width),
          .dropout = {spec.dropout}};
  for (std::int64_t i = 0; i < spec.layers; ++i) {
    Gpt::Block block{.attention_norm = nn::LayerNorm::init(width),
                     .attention = nn::MultiHeadAttention::init(keys.next(), width, spec.heads, small),
                     .mlp_norm = nn::LayerNorm::init(width),
                     .expand = nn::Dense::init(keys.next(), width, 4 * width, small),
                     .contract = nn::Dense::init(keys.next(), 4 * width, width, small)};
    block.attention.output.weight = block.attention.output.weight * residual_scale;
    block.contract.weight = block.contract.weight * residual_scale;
    gpt.blocks.push_back(std::move(block));
  }
  return Network::of(spec, gpt);
}

TensorSplits split_gpt(const Spec& spec) {
  return TensorSplits()
      .vocabulary("model.tokens")
      .heads("model.blocks.*.attention", spec.heads)
      .columns("model.blocks.*.expand")
      .rows("model.blocks.*.contract");
}

std::vector<std::pair<std::string, Preset>> gpt_presets() {
  const auto sized = [](std::int64_t layers, std::int64_t heads, std::int64_t width, std::int64_t context) {
    return Spec{.layers = layers, .heads = heads, .width = width, .context = context};
  };
  constexpr std::int64_t kGpt2Vocabulary = 50'257;
  return {{"gpt-tiny", {sized(4, 4, 128, 64), text_recipe(12, 2000, 1e-3, 0.99), 1e-4}},
          {"gpt-small", {sized(6, 6, 384, 256), text_recipe(8, 5000, 1e-3, 0.99), 1e-4}},
          {"gpt2", {sized(12, 12, 768, 1024), text_recipe(8, 5000, 6e-4, 0.95), 3e-5, kGpt2Vocabulary}},
          {"gpt-300m", {sized(24, 16, 1024, 1024), text_recipe(8, 5000, 6e-4, 0.95), 3e-5}}};
}

/// The keys of config.json that would change the result, each with the values that a Gpt computes. The first
/// is the default of `transformers`.
std::map<std::string, std::vector<Setting>> fixed_settings(const Spec& spec) {
  return {{"activation_function", {"gelu_new", "gelu_pytorch_tanh"}},
          {"layer_norm_epsilon", {1e-5}},
          {"n_inner", {4 * spec.width}},
          {"scale_attn_weights", {true}},
          {"scale_attn_by_inverse_layer_idx", {false}},
          {"add_cross_attention", {false}},
          {"tie_word_embeddings", {true}}};
}

Spec read_gpt2(const ModelConfig& config) {
  Spec spec{.outputs = config.size("vocab_size"),
            .layers = config.size("n_layer"),
            .heads = config.size("n_head"),
            .width = config.size("n_embd"),
            .context = config.size("n_positions")};
  for (const auto& [key, values] : fixed_settings(spec)) config.require(key, values);
  return spec;
}

Settings write_gpt2(const Spec& spec) {
  Settings config{
      {"model_type", "gpt2"},        {"architectures", std::vector<std::string>{"GPT2LMHeadModel"}},
      {"vocab_size", spec.outputs},  {"n_layer", spec.layers},
      {"n_head", spec.heads},        {"n_embd", spec.width},
      {"n_positions", spec.context}, {"embd_pdrop", spec.dropout},
      {"resid_pdrop", spec.dropout}, {"attn_pdrop", 0.0}};
  for (const auto& [key, values] : fixed_settings(spec)) config[key] = values.front();
  return config;
}

TensorNames gpt2_tensors(const Spec& /*spec*/) {
  return {
      .prefix = "transformer.",
      // Both sides store a dense layer as [inputs, outputs], so only the names differ.
      .renamings = {{"model.", ""},
                    {"tokens.", "wte."},
                    {"positions.", "wpe."},
                    {"blocks.", "h."},
                    {"attention_norm.", "ln_1."},
                    {"mlp_norm.", "ln_2."},
                    {"norm.", "ln_f."},
                    {"attention.qkv.", "attn.c_attn."},
                    {"attention.output.", "attn.c_proj."},
                    {"expand.", "mlp.c_fc."},
                    {"contract.", "mlp.c_proj."},
                    {".table", ".weight"},
                    {".scale", ".weight"}},
      // Older files hold each block's causal mask.
      .ignored = {".attn.bias", ".attn.masked_bias"},
      .tied = {"lm_head.weight", "wte.weight"},
  };
}

const bool kGpt = register_family({
    .kind = "gpt",
    .inputs = Inputs::tokens,
    .sizes = {"layers", "heads", "width"},
    .has_positions = true,
    .lora_layers = {"attention"},
    .presets = gpt_presets(),
    .check = check_gpt,
    .init = init_gpt,
    .splits = split_gpt,
    .hugging_face =
        {{.model_types = {"gpt2"}, .read = read_gpt2, .write = write_gpt2, .tensors = gpt2_tensors}},
});

void check_is_gpt(const Spec& spec) {
  if (spec.kind == "gpt") return;
  throw InvalidArgument(fmt::format(
      "this model is of the kind {}, and not a gpt. Use load_pretrained and save_pretrained.", spec.kind));
}

}  // namespace

LanguageModel load_gpt2(const std::filesystem::path& folder) {
  LanguageModel model = load_pretrained(folder);
  check_is_gpt(model.spec);
  return model;
}

void save_gpt2(const std::filesystem::path& folder, const LanguageModel& model) {
  check_is_gpt(model.spec);
  save_pretrained(folder, model);
}

}  // namespace shoal::models
