// Residual networks (He and others, 2015), with the stride on a block's 3x3 convolution.

#include <algorithm>
#include <map>

#include <fmt/core.h>

#include "shoal/math.h"
#include "shoal/model_family.h"

namespace shoal::models {
namespace {

struct ConvNorm {
  nn::Conv convolution;
  nn::BatchNorm normalization;
  SHOAL_FIELDS(convolution, normalization)

  static ConvNorm init(Keys& keys, std::int64_t inputs, std::int64_t outputs, std::int64_t side,
                       std::int64_t stride) {
    const std::pair edge{side / 2, side / 2};
    return {nn::Conv::init(keys.next(), inputs, outputs, {side, side},
                           {.stride = {stride}, .padding = Padding::of({edge, edge})},
                           {nn::he_normal(), /*bias=*/false}),
            nn::BatchNorm::init(outputs)};
  }
  Array operator()(const Array& x, const nn::Pass& pass) { return normalization(convolution(x), pass); }
};

struct ResidualBlock {
  std::vector<ConvNorm> layer;
  /// Where the block changes the size or the channels.
  std::optional<ConvNorm> shortcut;
  SHOAL_FIELDS(layer, shortcut)

  Array operator()(const Array& x, const nn::Pass& pass) {
    Array y = x;
    for (std::size_t i = 0; i < layer.size(); ++i) y = layer[i](i == 0 ? y : relu(y), pass);
    return relu(y + (shortcut ? (*shortcut)(x, pass) : x));
  }

  /// Only the statistics leave `remat`: a weight that came out of it would count as state, and not be
  /// trained.
  Array with_remat(const Array& x, const nn::Pass& pass) {
    const auto [y, statistics] = remat([&] {
      ResidualBlock after = *this;
      const Array output = after(x, pass);
      Arrays moved;
      for (const Array* statistic : after.running_statistics()) moved.push_back(*statistic);
      return std::pair{output, moved};
    })();
    auto next = statistics.begin();
    for (Array* statistic : running_statistics()) *statistic = *next++;
    return y;
  }

  std::vector<Array*> running_statistics() {
    std::vector<Array*> all;
    const auto add = [&](ConvNorm& part) {
      all.insert(all.end(), {&part.normalization.running_mean, &part.normalization.running_variance});
    };
    std::ranges::for_each(layer, add);
    if (shortcut) add(*shortcut);
    return all;
  }
};

struct ResNet {
  ConvNorm stem;
  std::vector<std::vector<ResidualBlock>> stages;
  nn::Dense head;
  /// Applied to what the head sees.
  nn::Dropout dropout;
  /// By channel: what trained weights take off pixels from 0 to 1, and then divide them by.
  std::vector<double> mean, deviation;
  SHOAL_FIELDS(stem, stages, head, dropout, mean, deviation)

  /// `images` is [batch, height, width, channels], or [batch, height, width]. Grey ones do for a model of
  /// colour.
  Array operator()(const Array& images, nn::Pass& pass) {
    const auto by_channel = [](const std::vector<double>& values) {
      return array(std::vector<float>(values.begin(), values.end()));
    };
    Array x = split_across_tensor_axis(images.ndim() == 3 ? expand_dims(images, 3) : images, /*axis=*/1);
    if (!mean.empty()) x = (x - by_channel(mean)) / by_channel(deviation);
    {
      const NamedScope scope("stem");
      x = max_pool(relu(stem(x, pass)),
                   {.window = {3}, .stride = {2}, .padding = Padding::of({{1, 1}, {1, 1}})});
    }
    for (std::size_t stage = 0; stage < stages.size(); ++stage) {
      for (std::size_t i = 0; i < stages[stage].size(); ++i) {
        const NamedScope scope(fmt::format("stages.{}.{}", stage, i));
        ResidualBlock& block = stages[stage][i];
        x = pass.remat ? block.with_remat(x, pass) : block(x, pass);
      }
    }
    const NamedScope scope("head");
    return head(dropout(shoal::mean(x, {1, 2}), pass));
  }
};

/// What a Spec's options say.
struct Plan {
  explicit Plan(const Spec& spec, const ModelConfig& config)
      : depths(config.get("depths", Shape(spec.hidden.size(), 2))),
        has_bottlenecks(config.get("layer_type", std::string("basic")) == "bottleneck"),
        mean(config.numbers("mean", {})),
        deviation(config.numbers("std", {})) {}
  explicit Plan(const Spec& spec) : Plan(spec, ModelConfig(spec.options, "resnet")) {}

  /// The blocks of each stage.
  Shape depths;
  bool has_bottlenecks;
  std::vector<double> mean, deviation;
};

std::int64_t channels_of(const Spec& spec) { return spec.input.size() == 3 ? spec.input[2] : 1; }

void check_resnet(const Spec& spec) {
  constexpr std::int64_t kMostBlocks = 1000;
  const Plan plan(spec);
  if (spec.hidden.empty() || spec.hidden.size() != plan.depths.size() ||
      std::ranges::any_of(plan.depths, [](std::int64_t depth) { return depth < 1 || depth > kMostBlocks; })) {
    throw InvalidArgument(fmt::format(
        "resnet: hidden has {} widths, for stages of {} blocks. Give each stage a width, and 1 to {} blocks.",
        spec.hidden.size(), to_string(plan.depths), kMostBlocks));
  }
  if (plan.mean.size() != plan.deviation.size() ||
      (!plan.mean.empty() && channels_of(spec) != 1 && channels_of(spec) != std::ssize(plan.mean))) {
    throw InvalidArgument(
        fmt::format("resnet: the images have {} channels, and the weights are for {}. Use such images.",
                    channels_of(spec), plan.mean.size()));
  }
}

Network init_resnet(Keys& keys, const Spec& spec) {
  const Plan plan(spec);
  const ConvNorm stem =
      ConvNorm::init(keys, plan.mean.empty() ? channels_of(spec) : std::ssize(plan.mean), spec.width, 7, 2);
  std::vector<std::vector<ResidualBlock>> stages;
  std::int64_t inputs = spec.width;
  for (const std::int64_t outputs : spec.hidden) {
    std::vector<ResidualBlock>& blocks = stages.emplace_back(plan.depths[stages.size()]);
    for (ResidualBlock& block : blocks) {
      const std::int64_t stride = stages.size() > 1 && &block == &blocks.front() ? 2 : 1;
      const std::int64_t narrow = outputs / 4;
      block.layer = plan.has_bottlenecks ? std::vector{ConvNorm::init(keys, inputs, narrow, 1, 1),
                                                       ConvNorm::init(keys, narrow, narrow, 3, stride),
                                                       ConvNorm::init(keys, narrow, outputs, 1, 1)}
                                         : std::vector{ConvNorm::init(keys, inputs, outputs, 3, stride),
                                                       ConvNorm::init(keys, outputs, outputs, 3, 1)};
      // Each block starts as the identity, which lets a deep network learn from its first step.
      block.layer.back().normalization.scale = zeros({outputs});
      if (stride > 1 || inputs != outputs) block.shortcut = ConvNorm::init(keys, inputs, outputs, 1, stride);
      inputs = outputs;
    }
  }
  // A small head leaves trained features alone until it has learnt something.
  const nn::Dense head = nn::Dense::init(keys.next(), inputs, spec.outputs, {nn::normal(0.01)});
  return Network::of(spec, ResNet{stem, stages, head, {spec.dropout}, plan.mean, plan.deviation});
}

/// By the names that `timm` and the presets share.
const std::map<std::string, Spec>& standard_sizes() {
  const auto sized = [](const Shape& depths, bool has_bottlenecks) {
    return Spec{.hidden = has_bottlenecks ? Shape{256, 512, 1024, 2048} : Shape{64, 128, 256, 512},
                .width = 64,
                .options = {{"depths", depths}, {"layer_type", has_bottlenecks ? "bottleneck" : "basic"}}};
  };
  static const std::map<std::string, Spec> kSizes{{"resnet18", sized({2, 2, 2, 2}, false)},
                                                  {"resnet34", sized({3, 4, 6, 3}, false)},
                                                  {"resnet50", sized({3, 4, 6, 3}, true)}};
  return kSizes;
}

std::vector<std::pair<std::string, Preset>> resnet_presets() {
  std::vector<std::pair<std::string, Preset>> presets;
  Recipe recipe = image_recipe(10);
  recipe.warmup_steps = Recipe::kAutomaticWarmup;
  for (const auto& [name, spec] : standard_sizes())
    presets.emplace_back(
        name, Preset{.spec = spec, .recipe = recipe, .fine_tuning_rate = 1e-3, .augment = {"crop", "flip"}});
  return presets;
}

bool is_from_timm(const ModelConfig& config) { return !config.has("model_type"); }

Spec read_from_timm(const ModelConfig& config) {
  const ModelConfig images = config.part("pretrained_cfg");
  config.require("architecture", {"resnet18", "resnet34", "resnet50"});
  for (const char* key : {"global_pool", "model_args.global_pool"}) config.require(key, {"avg"});
  const ModelConfig arguments = config.part("model_args");
  for (const auto& [key, value] : arguments.values()) {
    if (key != "global_pool" && key != "num_classes" && key != "in_chans")
      arguments.refuse(key, "Shoal has only the standard ResNets. Use one without that.");
  }
  const Shape size = images.get("input_size", Shape{3, 224, 224});
  if (size.size() != 3) images.refuse("input_size", "an image has three sizes. Download the file again.");
  Spec spec = standard_sizes().at(config.get("architecture", std::string()));
  spec.input = {size[1], size[2], size[0]};
  spec.outputs = config.size("num_classes");
  for (const char* key : {"mean", "std"}) {
    if (!images.has(key)) images.refuse(key, "the weights need it. Download the file again.");
    spec.options[key] = images.values().at(key);
  }
  spec.options["architecture"] = config.values().at("architecture");
  return spec;
}

Spec read_from_transformers(const ModelConfig& config) {
  const ModelConfig images = config.part("preprocessor");
  if (!images.has("image_mean") || !images.has("image_std"))
    images.refuse("image_mean", "the weights need it. Download preprocessor_config.json into the folder.");
  config.require("hidden_act", {"relu"});
  config.require("layer_type", {"basic", "bottleneck"});
  for (const char* key : {"downsample_in_first_stage", "downsample_in_bottleneck"})
    config.require(key, {false});
  for (const char* key : {"do_resize", "do_rescale", "do_normalize"}) images.require(key, {true});
  images.require("rescale_factor", {1.0 / 255});
  images.require("image_processor_type", {"ConvNextImageProcessor", "ConvNextImageProcessorFast",
                                          "ConvNextImageProcessorPil", "ConvNextFeatureExtractor"});
  images.require("feature_extractor_type", {"ConvNextFeatureExtractor"});
  const std::int64_t side = images.size(images.has("size") ? "size" : "size.shortest_edge");
  const auto labels = static_cast<std::int64_t>(config.part("id2label").values().size());
  const Spec& usual = standard_sizes().at("resnet50");
  return {.input = {side, side, config.size("num_channels", 3)},
          // `transformers` leaves the labels out when there are two without names.
          .outputs = labels > 0 ? labels : config.size("num_labels", 2),
          .hidden = config.get("hidden_sizes", usual.hidden),
          .width = config.size("embedding_size", usual.width),
          .options = {{"depths", config.get("depths", Plan(usual).depths)},
                      {"layer_type", config.get("layer_type", std::string("bottleneck"))},
                      {"mean", images.values().at("image_mean")},
                      {"std", images.values().at("image_std")}}};
}

data::ImageFit read_fit(const ModelConfig& config) {
  const ModelConfig images = config.part(is_from_timm(config) ? "pretrained_cfg" : "preprocessor");
  images.require("crop_mode", {"center"});
  images.require("interpolation", {"bicubic", "bilinear"});
  // Pillow's numbers for those two.
  images.require("resample", {std::int64_t{3}, std::int64_t{2}});
  const bool is_linear =
      images.get("interpolation", std::string()) == "bilinear" || images.get("resample", 0) == 2;
  const double share = images.get("crop_pct", 0.875);
  if (!(share >= 0.1 && share <= 1))
    images.refuse("crop_pct", "Shoal crops a share from 0.1 to 1. Use such a model.");
  // From this size on, the processor of `transformers` stretches the whole picture.
  constexpr std::int64_t kStretchedSide = 384;
  const bool stretches =
      !is_from_timm(config) && read_from_transformers(config).input.front() >= kStretchedSide;
  return {stretches ? 0 : share, is_linear ? data::ImageFilter::bilinear : data::ImageFilter::bicubic,
          /*rounds_offset=*/is_from_timm(config)};
}

TensorNames resnet_tensors(const Spec& spec) {
  TensorNames names{.renamings = {{"model.", ""}, {".scale", ".weight"}, {"running_variance", "running_var"}},
                    .has_outputs_first = true,
                    .ignored = {".num_batches_tracked"}};
  auto& renamings = names.renamings;
  if (!spec.options.contains("architecture")) {
    names.prefix = "resnet.";
    renamings.insert(renamings.end(), {{"stem.", "embedder.embedder."}, {"head.", "classifier.1."}});
    for (std::size_t stage = 0; stage < spec.hidden.size(); ++stage)
      renamings.emplace_back(fmt::format("stages.{}.", stage),
                             fmt::format("encoder.stages.{}.layers.", stage));
    return names;
  }
  renamings.insert(renamings.end(), {{"stem.convolution", "conv1"},
                                     {"stem.normalization", "bn1"},
                                     {"shortcut.convolution", "downsample.0"},
                                     {"shortcut.normalization", "downsample.1"},
                                     {"head.", "fc."}});
  for (std::size_t i = 0; i < spec.hidden.size(); ++i) {
    renamings.insert(renamings.end(), {{fmt::format("layer.{}.convolution", i), fmt::format("conv{}", i + 1)},
                                       {fmt::format("layer.{}.normalization", i), fmt::format("bn{}", i + 1)},
                                       {fmt::format("stages.{}.", i), fmt::format("layer{}.", i + 1)}});
  }
  return names;
}

const bool kResNet = register_family({
    .kind = "resnet",
    .inputs = Inputs::images,
    .sizes = {"hidden", "width"},
    .head = "model.head",
    .presets = resnet_presets(),
    .check = check_resnet,
    .init = init_resnet,
    .splits = [](const Spec& /*spec*/) { return TensorSplits().columns("model.head"); },
    .hugging_face = {{.model_types = {"resnet", "resnet18", "resnet34", "resnet50"},
                      .read =
                          [](const ModelConfig& config) {
                            return is_from_timm(config) ? read_from_timm(config)
                                                        : read_from_transformers(config);
                          },
                      .tensors = resnet_tensors,
                      .fit = read_fit}},
});

}  // namespace
}  // namespace shoal::models
