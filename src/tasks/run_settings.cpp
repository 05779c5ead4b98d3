// The table of a run's settings, which takes in the Trainer's. A new setting is a field, a row here, and its
// use.

#include "tasks/run_settings.h"

#include <fmt/ranges.h>

namespace shoal::tasks {
namespace {

constexpr const char* kAutomaticMesh = "auto";

/// For the rows whose defaults are the preset's, and not the struct's.
bool from_preset(SettingInfo& row) {
  row.default_text.clear();
  return true;
}

SettingsTable<models::Recipe> recipe_settings() {
  using models::Recipe;
  const std::vector<std::string> adamw{"optimizer", "adamw"};
  return SettingsTable<Recipe>()
      .add("lr", "R", &Recipe::learning_rate, "The peak learning rate")
      .add("warmup-steps", "N", &Recipe::warmup_steps,
           "Steps over which the rate rises (text: a tenth of the run, up to 100)")
      .add("final-lr-fraction", "F", &Recipe::final_fraction,
           "Where the cosine decay ends; 1 keeps the rate constant")
      .add("optimizer", "NAME", &Recipe::optimizer,
           "sgd, momentum, nesterov, adagrad, rmsprop, adam or adamw", {.changes_step_time = true})
      .add("beta1", "R", &Recipe::beta1, "Adam's first decay rate, or the momentum",
           {.only_with = {"optimizer", "adamw", "adam", "momentum", "nesterov"}})
      .add("beta2", "R", &Recipe::beta2, "Adam's second decay rate",
           {.only_with = {"optimizer", "adamw", "adam"}})
      .add("weight-decay", "R", &Recipe::weight_decay, "For adamw", {.only_with = adamw})
      .add("decay-matrices-only", "", &Recipe::decay_matrices_only,
           "Spare biases and norms; =false turns it off", {.only_with = adamw})
      .add("clip", "NORM", &Recipe::clip_norm, "The limit on the gradient norm; 0 for none");
}

SettingsTable<models::Spec> size_settings() {
  using models::Spec;
  const SettingTraits size{.least = 1, .changes_step_time = true};
  return SettingsTable<Spec>()
      .add("hidden", "N,N", &Spec::hidden,
           "mlp, cnn: widths of the hidden dense layers. llama: of the MLP. resnet: of the stages", size)
      .add("layers", "N", &Spec::layers, "cnn: stages. gpt, llama: blocks. lstm: layers", size)
      .add("heads", "N", &Spec::heads, "gpt, llama: attention heads", size)
      .add("kv-heads", "N", &Spec::kv_heads, "llama: heads of keys and values, if fewer", size)
      .add("width", "N", &Spec::width, "cnn, resnet: first channels. gpt, llama, lstm: features per token",
           size)
      .add("context", "N", &Spec::context, "gpt, llama, lstm: tokens per sequence", size)
      .add("dropout", "P", &Spec::dropout, "The share of activations to drop", {.changes_step_time = true});
}

SettingsTable<models::Spec> lora_settings() {
  using Lora = nn::LoraOptions;
  SettingsTable<Lora> table;
  table
      .add("lora", "RANK", &Lora::rank,
           "Freeze the weights of --init, and train adapters of this rank, such as 8",
           {.least = 1, .changes_step_time = true})
      .add("lora-alpha", "A", &Lora::alpha, "The adapters are scaled by this over the rank",
           {.least = 1, .default_text = "twice the rank"})
      .add("lora-layers", "NAME,...", &Lora::layers,
           "Adapt the dense layers with one of these in their paths; or all",
           {.changes_step_time = true, .default_text = "those of attention"});
  return SettingsTable<models::Spec>().include(table, &models::Spec::lora);
}

bool adapt_trainer_row(SettingInfo& row) {
  if (row.name == "batch") row.default_text = "from MODEL";
  if (row.name == "patience") row.default_text = "from the data";
  if (row.name == "frozen") row.help = "Parts that stay as they are, such as tokens,blocks.0-5";
  return row.role != SettingRole::invocation;
}

/// The Trainer's row, which here also takes "auto".
SettingsTable<RunSettings>::Row with_automatic_mesh(SettingsTable<RunSettings>::Row row) {
  row.help += "; auto lets the planner choose";
  row.parse = [sizes = row.parse](RunSettings& settings, const GivenSetting& given) {
    settings.plans_mesh = to_string(given.value) == kAutomaticMesh;
    if (!settings.plans_mesh) sizes(settings, given);
  };
  row.get = [sizes = row.get](const RunSettings& settings) {
    return settings.plans_mesh ? std::string(kAutomaticMesh) : sizes(settings);
  };
  return row;
}

SettingsTable<RunSettings> make_run_settings() {
  const std::string models =
      fmt::format("One of {}; --init makes it optional", fmt::join(models::preset_names(), ", "));
  SettingsTable<RunSettings> table;
  table.group("Options")
      .add("model", "MODEL", &RunSettings::model, models.c_str(),
           {.changes_step_time = true, .is_positional = true})
      .add(
          "data", "PATH", &RunSettings::data,
          "Tables, images, .npz files, texts or .jsonl files: a file, a folder or a pattern; may be repeated",
          {.is_path = true})
      .add("init", "DIR", &RunSettings::init,
           "Start from the weights and sizes of another run, or of a folder from Hugging Face",
           {.is_path = true})
      .include(reading_settings(), &RunSettings::reading)
      .group("Data")
      .add("augment", "KIND,...", &RunSettings::augment,
           "Images: change each at random in training, by crop, flip or colour",
           {.default_text = "crop,flip for a resnet, else none"})
      .group("Sizes (defaults come from MODEL)")
      .include(size_settings(), &RunSettings::spec, from_preset)
      .add("classes", "N", &RunSettings::classes,
           "Images: the number of classes, if the labels do not show it", {.least = 1})
      .group("LoRA")
      .include(lora_settings(), &RunSettings::spec)
      .add("base", "DIR", &RunSettings::base,
           "With --resume or --init: where that run's frozen weights are, if they have moved",
           {.is_path = true})
      .group("Optimizer (defaults come from MODEL)")
      .include(recipe_settings(), &RunSettings::recipe, from_preset)
      .group("Training")
      .add("dtype", "f32|bf16", &RunSettings::dtype,
           "bf16 rounds the operands of matrix products; weights and sums stay f32",
           {.changes_step_time = true})
      .include(trainer_settings(), &RunSettings::trainer, adapt_trainer_row);
  return table.add(with_automatic_mesh(*table.find("mesh")));
}

}  // namespace

const EnumNames& names_of(Precision /*any*/) {
  static const EnumNames kNames{"dtype", {"f32", "bf16"}};
  return kNames;
}

const SettingsTable<TableSpelling>& spelling_settings() {
  using Spelling = TableSpelling;
  static const auto kTable =
      SettingsTable<Spelling>()
          .group("Table files (found from the file by default)")
          .add("separator", "C", &Spelling::separator, "The character between cells, or tab")
          .add("decimal", "point|comma", &Spelling::decimal, "Whether 1,234 is a thousand or about one")
          .add("date-order", "dmy|mdy|ymd", &Spelling::date_order,
               "Whether 01/02/2024 is in February or January")
          .add("encoding", "NAME", &Spelling::encoding,
               "Of tables and texts, such as windows-1252 or shift_jis", {.default_text = "UTF-8"})
          .add("missing", "TEXT,...", &Spelling::missing,
               "Cells that mean a missing value, besides NA, null and the like")
          .add("not-missing", "TEXT,...", &Spelling::not_missing,
               "Categories that look like a missing value, such as NA")
          .add("header-line", "N", &Spelling::header_line, "The line that holds the names of the columns",
               {.least = 1})
          .add("no-header", "", &Spelling::no_header,
               "The first row is data, and the columns are named 1, 2 and so on")
          .add("skip-bad-rows", "", &Spelling::skip_bad_rows, "Count and pass over rows that cannot be read");
  return kTable;
}

const SettingsTable<TableSettings>& table_settings() {
  using Table = TableSettings;
  static const auto kTable =
      SettingsTable<Table>()
          .group("Tables")
          .add("target", "COLUMN", &Table::target, "The column to predict")
          .add("task", "NAME", &Table::task, "classification or regression",
               {.default_text = "from the target"})
          .add("id", "COLUMN", &Table::id, "Leave this column out, and copy it into predictions")
          .add("ignore", "COLUMN,...", &Table::ignore, "Leave these columns out")
          .add("numeric", "COLUMN,...", &Table::numeric, "Use these columns as numbers")
          .add("categorical", "COLUMN,...", &Table::categorical, "Use these columns as categories")
          .add("class-weights", "LABEL=W,...", &Table::class_weights,
               "Weigh the classes in the loss, or: balanced")
          .include(spelling_settings(), &Table::spelling);
  return kTable;
}

const SettingsTable<ReadingSettings>& reading_settings() {
  using Reading = ReadingSettings;
  static const auto kTable =
      SettingsTable<Reading>()
          .group("Data")
          .add("val-data", "PATH", &Reading::validation_data, "Validate on this, and not on a part of --data",
               {.is_path = true})
          .add("val-share", "F", &Reading::validation_share, "Tables, image folders: the share to hold out",
               {.default_text = "0.2"})
          .add("val-seed", "S", &Reading::validation_seed, "Decides which examples are held out",
               {.default_text = "as for --init, or --seed"})
          .add("fold", "I/K", &Reading::fold,
               "Validate on the I-th of K parts of the training data, and leave the held-out part unseen")
          .add("image-size", "HxW", &Reading::image_size, "Image folders: resize every image to this")
          .add("skip-bad-images", "", &Reading::skip_bad_images, kSkipBadImagesHelp)
          .include(table_settings(), &Reading::table);
  return kTable;
}

const SettingsTable<RunSettings>& run_settings() {
  static const auto kTable = make_run_settings();
  return kTable;
}

}  // namespace shoal::tasks
