#include "sweep/sweep_folder.h"

#include <fstream>

#include "base/text.h"
#include "data/json.h"
#include "shoal/tables.h"

namespace shoal {
namespace detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr const char* kDescription = "sweep.json";
constexpr const char* kResults = "results";
constexpr const char* kClaims = ".claims";
constexpr int kCsvDigits = 6;

Json texts_of(const Settings& settings) {
  Json texts = Json::object();
  for (const auto& [name, value] : settings) texts[name] = to_string(value);
  return texts;
}

std::string text_of(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

/// Gives the file's object to `take`, which may assume its form.
void read_object(const fs::path& file, std::string_view remedy, const auto& take) {
  try {
    take(parse_object(read_file(file), file.string(), remedy));
  } catch (const Json::exception&) {
    fail<DataLoss>("{} is damaged. {}", file.string(), remedy);
  }
}

std::string name_of(const Leg& leg) {
  return fmt::format("{:03}-{}-{}", leg.trial + 1, leg.fold + 1, leg.rung + 1);
}

fs::path trial_folder(const fs::path& sweep, const Leg& leg) {
  return sweep / "trials" / fmt::format("{:03}", leg.trial + 1);
}

}  // namespace

SweepFolder::SweepFolder(fs::path path) : path_(std::move(path)) {
  read_object(path_ / kDescription, "Restore it from a copy.", [&](const Json& json) {
    if (json.at("version") != kVersion) {
      fail("{} is a sweep of version {}, and this Shoal reads version {}. Use a newer Shoal.", path_.string(),
           json.at("version").dump(), kVersion);
    }
    rules_ = {json.at("folds"), json.at("rungs"), json.at("factor"), json.at("metric")};
    json.at("trials").get_to(trials_);
  });
  rules_.check();
  progress_ = progress_of(rules_, std::ssize(trials_), results_);
  refresh();
}

SweepFolder SweepFolder::open(const fs::path& path, const sweep::Search& search,
                              const std::string& fingerprint) {
  Json wanted{{"version", kVersion},    {"settings", texts_of(search.fixed)},
              {"data", fingerprint},    {"folds", search.folds},
              {"rungs", search.rungs},  {"factor", search.factor},
              {"metric", search.metric}};
  for (const Settings& trial : search.choices()) wanted["trials"].push_back(texts_of(trial));
  if (!sweep::is_sweep(path)) {
    // In this order, since another process may be starting the same sweep.
    std::error_code ignored;
    for (const char* name : {"config.toml", "trials", kResults}) {
      if (fs::exists(path / name, ignored) && !sweep::is_sweep(path))
        fail("{} is no sweep, and has {}. Choose another folder.", path.string(), name);
    }
    create_folder(path);
    replace_file(path / kDescription, text_of(wanted));
  }
  SweepFolder folder(path);
  read_object(path / kDescription, "Restore it from a copy.", [&](const Json& saved) {
    for (const auto& [key, value] : wanted.items()) {
      if (saved.at(key) != value)
        fail("{} holds a sweep that differs in its {}. Go on with the same, or choose another folder.",
             path.string(), key);
    }
  });
  for (const char* name : {kResults, kClaims}) create_folder(path / name);
  return folder;
}

fs::path SweepFolder::run_of(const Leg& leg) const {
  const fs::path trial = trial_folder(path_, leg);
  return rules_.folds == 1 ? trial : trial / fmt::format("fold-{}", leg.fold + 1);
}

fs::path SweepFolder::result_of(const Leg& leg) const { return path_ / kResults / (name_of(leg) + ".json"); }
fs::path SweepFolder::claim_of(const Leg& leg) const { return path_ / kClaims / name_of(leg); }

bool SweepFolder::refresh() {
  const std::size_t at_first = results_.size();
  // The results of one rung open the next.
  for (std::size_t before = at_first;; before = results_.size()) {
    for (const Leg& leg : progress_.open) {
      if (std::error_code ignored; !fs::exists(result_of(leg), ignored)) continue;
      // A trial's folder may be past this rung, so the trial has to start over.
      const std::string remedy =
          fmt::format("Remove {} and {}/{:03}-*, and run the sweep again.", trial_folder(path_, leg).string(),
                      (path_ / kResults).string(), leg.trial + 1);
      read_object(result_of(leg), remedy, [&](const Json& json) {
        results_[leg] = {json.at("steps"), json.at("scores"), json.at("error"), json.at("diverged")};
      });
    }
    if (results_.size() == before) break;
    progress_ = progress_of(rules_, std::ssize(trials_), results_);
  }
  for (sweep::Standing& standing : progress_.leaderboard.standings) {
    if (!standing.runs.empty()) continue;
    standing.settings = trials_[standing.trial - 1];
    for (std::int64_t fold = 0; fold < rules_.folds; ++fold)
      standing.runs.push_back(run_of({standing.trial - 1, fold}));
  }
  return results_.size() > at_first;
}

std::optional<File> SweepFolder::claim(const Leg& leg) const {
  File file = File::open_to_write(claim_of(leg));
  if (std::error_code ignored; !file.try_lock() || fs::exists(result_of(leg), ignored)) return std::nullopt;
  return file;
}

std::string SweepFolder::heartbeat_of(const Leg& leg) const {
  std::string beat;
  std::ifstream(claim_of(leg)) >> beat;
  return beat;
}

void SweepFolder::save_result(const Leg& leg, const LegResult& result) const {
  replace_file(result_of(leg), text_of({{"steps", result.steps},
                                        {"scores", result.scores},
                                        {"error", result.error},
                                        {"diverged", result.diverged}}));
}

void SweepFolder::save_leaderboard(const sweep::Leaderboard& leaderboard) const {
  std::string csv;
  for (const std::vector<std::string>& row : leaderboard.cells(kCsvDigits))
    csv += join(row, data::csv_cell, ",") + '\n';
  replace_file(path_ / "leaderboard.csv", csv);
}

}  // namespace detail

bool sweep::is_sweep(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / detail::kDescription, ignored);
}

sweep::Leaderboard sweep::read_leaderboard(const std::filesystem::path& folder) {
  return detail::SweepFolder(folder).progress().leaderboard;
}

}  // namespace shoal
