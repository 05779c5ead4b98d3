#include "tasks/sweep_inputs.h"

#include <algorithm>
#include <exception>
#include <utility>

#include <fmt/format.h>

#include "tasks/holdout.h"
#include "tasks/scorer.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

/// Without cross-validation or val-data, this part of the training data validates.
constexpr const char* kDefaultFold = "1/5";
/// If none of this many trials can start, the mistake is taken to be in what they share.
constexpr int kMostInspected = 16;

bool has(const auto& settings, std::string name) {
  const bool with_dashes = settings.contains(name);
  std::ranges::replace(name, '-', '_');
  return with_dashes || settings.contains(name);
}

void check_comparable(const sweep::Search& search, const fs::path& file) {
  for (const char* name : {"data", "target", "task", "val-data", "val-share", "val-seed", "fold"}) {
    if (has(search.space, name))
      fail("{}: trials that differ in {} cannot be compared. Move it out of [space].", file.string(), name);
  }
  if (has(search.space, "class-weights") && search.metric == "loss")
    fail("{}: losses with other class-weights cannot be compared. Set metric = \"accuracy\".", file.string());
  if ((has(search.fixed, "val-data") || has(search.fixed, "fold")) && search.folds > 1)
    fail("{}: folds chooses what validates, and so does val-data or fold. Keep one.", file.string());
}

bool decides_reading(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name == "init" || reading_settings().find(name) != nullptr;
}

std::optional<Origin> origin_of(const Choices& choices) {
  return choices.text("init").empty()
             ? std::nullopt
             : std::optional(Origin::load(choices.text("init"), [](const std::string& /*line*/) {}));
}

}  // namespace

Trial::Trial(const Settings& given, const fs::path& file, const EarlierRuns& earlier)
    : choices(given, file),
      origin(origin_of(choices)),
      settings(resolve(choices, origin)),
      run(read_run(settings, choices, origin, earlier)) {}

SweepInputs::SweepInputs(sweep::Search& search, fs::path file, EarlierRuns earlier, const Log& log)
    : file_(std::move(file)), earlier_(std::move(earlier)) {
  check_comparable(search, file_);
  for (const auto& [name, dimension] : search.space) {
    if (decides_reading(name)) varied_.push_back(name);
  }
  const bool fold_is_open = !has(search.fixed, "val-data") && !has(search.fixed, "fold") && search.folds == 1;
  const bool seed_is_open = !has(search.fixed, "val-seed");
  if (fold_is_open) search.fixed["fold"] = kDefaultFold;
  if (seed_is_open) search.fixed["val-seed"] = "0";
  inspect(search);

  const auto trained_on_fold = std::ranges::find_if(readings_, [](const auto& entry) {
    return entry.second.data.unscored > entry.second.data.validation.size;
  });
  if (fold_is_open && trained_on_fold != readings_.end()) {
    const Reading& reading = trained_on_fold->second;
    if (!reading.model.spec.reads_text() && !saved_holdout(reading.model)) {
      fail(
          "{}: init was trained on this data, of which only the test set is left to validate. Set val-data, "
          "to other data or to this.",
          file_.string());
    }
    search.fixed.erase("fold");
    if (seed_is_open) search.fixed["val-seed"] = std::to_string(reading.inherited_seed.value_or(0));
    log("The starting weights were trained on this data, so the part that they held out validates.");
    inspect(search);
  }

  const Reading& first = readings_.at(first_);
  for (const auto& [name, reading] : readings_) {
    check_validates(reading.data);
    if (split_of(reading.model) != split_of(first.model)) {
      fail(
          "{}: the models in init were trained on different examples of this data, so their trials cannot be "
          "compared. Set val-data to examples that none was trained on.",
          file_.string());
    }
  }
  fingerprint_ = first.data.training.fingerprint + ' ' + first.data.validation.fingerprint;
  log("Data: " + first.data.description);
  if (const std::optional<double> baseline = baseline_accuracy(first.model, first.data.validation))
    log(describe_baseline(first.model, *baseline));
  // The trials read the data themselves.
  for (auto& [name, reading] : readings_) reading.data = {};
}

void SweepInputs::inspect(const sweep::Search& search) {
  std::vector<Settings> trials = search.choices();
  for (Settings& trial : trials) {
    trial.insert(search.fixed.begin(), search.fixed.end());
    if (search.folds > 1) trial["fold"] = fmt::format("1/{}", search.folds);
    std::ignore = Choices(trial, file_).over({});
  }
  readings_.clear();
  std::map<std::string, int> attempts;
  std::exception_ptr mistake;
  for (const Settings& trial : trials) {
    const std::string name = name_of(trial);
    if (readings_.contains(name) || ++attempts[name] > kMostInspected) continue;
    try {
      readings_.emplace(name, inspect(trial, search.metric));
      if (readings_.size() == 1) first_ = name;
    } catch (const InvalidArgument&) {
      mistake = std::current_exception();
    }
  }
  if (readings_.empty()) std::rethrow_exception(mistake);
}

SweepInputs::Reading SweepInputs::inspect(const Settings& given, const std::string& metric) const {
  const Trial trial(given, file_, earlier_);
  const SavedModel& model = trial.run.model;
  if (metric != "loss" && (metric != "accuracy" || !classifies(model)))
    fail("{}: the metric is \"{}\". Choose loss, or for a classifier accuracy.", file_.string(), metric);
  Reading reading{given, fingerprints_of(trial, given), trial.run.data, model, std::nullopt};
  if (const auto saved = trial.origin ? saved_holdout(*trial.origin) : std::nullopt)
    reading.inherited_seed = saved->holdout.seed;
  // Only the first is described, and many copies of the data might not fit the memory.
  if (!readings_.empty()) reading.data.training.read = reading.data.validation.read = nullptr;
  return reading;
}

std::string SweepInputs::name_of(const Settings& trial) const {
  std::string name;
  for (const std::string& setting : varied_)
    name += fmt::format("{} {} = {}", name.empty() ? " with" : " and", setting, to_string(trial.at(setting)));
  return name;
}

std::map<std::string, std::string> SweepInputs::fingerprints_of(const Trial& trial,
                                                                const Settings& given) const {
  std::map<std::string, std::string> found{{"data" + name_of(given), trial.run.data.fingerprint}};
  if (trial.origin) {
    found["starting weights from " + to_string(given.at("init"))] =
        fmt::format("{:016x}", data::digest_of(tree_leaves(trial.origin->network)));
  }
  return found;
}

std::map<std::string, std::string> SweepInputs::fingerprints() const {
  std::map<std::string, std::string> all;
  for (const auto& [name, reading] : readings_)
    all.insert(reading.fingerprints.begin(), reading.fingerprints.end());
  return all;
}

Trial SweepInputs::read(const sweep::Task& task) const {
  Settings given = task.settings;
  if (task.fold) given["fold"] = fmt::format("{}/{}", task.fold->index + 1, task.fold->count);
  const auto found = readings_.find(name_of(given));
  if (found == readings_.end()) return {given, file_, earlier_};
  const Reading& reading = found->second;
  const auto stop = [&](const std::string& cause) {
    return IoError(
        fmt::format("{} Put that back and run the sweep again, or start it anew with another --out.", cause));
  };
  const auto read_unchanged = [&](const Settings& settings) {
    Trial trial(settings, file_, earlier_);
    for (const auto& [name, fingerprint] : fingerprints_of(trial, settings)) {
      if (fingerprint == reading.fingerprints.at(name)) continue;
      throw stop(fmt::format(
          "the sweep's {} changed while it ran{}, so later trials would not compare with earlier ones.", name,
          name.starts_with("data") ? " (" + trial.settings.data.name() + ')' : ""));
    }
    return trial;
  };
  try {
    return read_unchanged(given);
  } catch (const InvalidArgument&) {
    // The mistake is this trial's own only if the one that could start before still can.
    try {
      read_unchanged(reading.settings);
    } catch (const InvalidArgument& error) {
      throw stop(fmt::format("the sweep's data or starting weights changed while it ran: {}", error.what()));
    }
    throw;
  }
}

}  // namespace shoal::tasks
