#include "data_kind.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <utility>

namespace shoal::cli {
namespace {

/// The name of the first flag for tables that is set, or null.
const char* first_table_flag(const DataSettings& settings) {
  const char* found = nullptr;
  for_each_table_setting(settings, [&]<class Field>(const SettingInfo& info, const Field& field) {
    if (found == nullptr && field != Field()) found = info.name;
  });
  return found;
}

}  // namespace

bool has_extension(std::string_view path, std::initializer_list<std::string_view> extensions) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::any_of(extensions, [&](std::string_view extension) {
    return path.size() >= extension.size() &&
           std::ranges::equal(path.substr(path.size() - extension.size()), extension, {}, lower);
  });
}

const DataKind& kind_to_train(const TrainSettings& settings, const BuiltIn& model) {
  const DataSettings& input = settings.input;
  const bool text = model.spec.reads_text();
  const bool table = !text && (!input.target.empty() || model.of_data.contains(kTableKey) ||
                               has_extension(settings.data, {".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx"}));
  if (const char* flag = first_table_flag(input); flag != nullptr && !table)
    refuse("--{} is for tables. Leave it out, or train mlp on a table with --target COLUMN.", flag);
  if (!input.image_size.empty() && (text || table))
    refuse("--image-size is for folders of images. Leave it out.");
  if (text && !(input.validation_data + input.validation_share).empty())
    refuse(
        "a tenth of a text or of its prompts validates. Leave out --val-data and --val-share, and use `shoal "
        "eval "
        "--whole`.");
  return table ? table_kind() : kind_of(model);
}

const DataKind& kind_of(const BuiltIn& model) {
  return model.spec.reads_text()             ? text_kind()
         : model.of_data.contains(kTableKey) ? table_kind()
                                             : image_kind();
}

EvaluationOptions scoring_options(const BuiltIn& model, std::vector<Device> devices, const WaitLimit& wait) {
  return {2 * model.efficient_examples(), std::move(devices), wait};
}

data::Holdout holdout_of(const TrainSettings& settings) {
  const DataSettings& input = settings.input;
  data::Holdout holdout{.seed = settings.seed};
  if (!input.validation_seed.empty()) parse({input.validation_seed, "--val-seed"}, holdout.seed);
  if (!input.validation_data.empty()) holdout.share = 0;
  if (input.validation_share.empty()) return holdout;
  if (!input.validation_data.empty())
    refuse("--val-data and --val-share both choose what validates. Keep one.");
  parse({input.validation_share, "--val-share"}, holdout.share);
  if (holdout.share <= 0 || holdout.share >= 1)
    refuse("--val-share is {}. Choose a fraction between 0 and 1, such as 0.2.", input.validation_share);
  return holdout;
}

void accept_split(const TrainingData& data, const TrainSettings& settings, bool held_out, BuiltIn& model) {
  if (data.training.size == 0 || data.validation.size == 0) {
    refuse(
        "{} is too small: {} would train, and {} validate. Add more, change --val-share, or pass --val-data.",
        settings.data, count_of(data.training.size, "example"), data.validation.size);
  }
  model.of_data.erase(kHoldoutKey);
  if (!held_out) return;
  const data::Holdout holdout = holdout_of(settings);
  model.of_data[kHoldoutKey] =
      fmt::format("{},{},{}", holdout.share, holdout.seed, data.validation.fingerprint);
}

Source held_out_or_all(const EvalArguments& arguments, const BuiltIn& model,
                       const std::function<TrainingData(const data::Holdout&)>& read) {
  const auto found = model.of_data.find(kHoldoutKey);
  const auto saved = split_list(found == model.of_data.end() || arguments.whole ? "" : found->second);
  std::error_code ignored;
  if (saved.size() == 3 && std::filesystem::is_other(arguments.data, ignored)) {
    print_log("A pipe is read once, so all its rows are scored, also any that the model was trained on.");
  } else if (saved.size() == 3) {
    data::Holdout holdout;
    parse({saved[0], "the model's holdout"}, holdout.share);
    parse({saved[1], "the model's holdout"}, holdout.seed);
    if (const TrainingData parts = read(holdout); parts.validation.fingerprint == saved[2]) {
      print_log(
          fmt::format("{}This is the data that the model was trained on, so only the {} that it held out are "
                      "scored. --whole scores all.",
                      parts.description, count_of(parts.validation.size, "example")));
      return parts.validation;
    }
  }
  const TrainingData all = read({.share = 0});
  if (!all.description.empty()) print_log(all.description.substr(0, all.description.size() - 1));
  // Data that comes in two parts has its own idea of what validates.
  return all.validation.size > 0 ? all.validation : all.training;
}

}  // namespace shoal::cli
