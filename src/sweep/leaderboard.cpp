#include <array>
#include <set>

#include "base/fail.h"
#include "shoal/sweep.h"

namespace shoal::sweep {

std::string to_string(Standing::State state) {
  constexpr std::array kNames{"waiting", "running", "stopped", "finished", "diverged", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

std::vector<Standing> Leaderboard::best(std::int64_t count) const {
  std::vector<Standing> chosen;
  for (const Standing& standing : standings) {
    if (std::ssize(chosen) < count && !standing.scores.empty()) chosen.push_back(standing);
  }
  return chosen;
}

std::vector<std::vector<std::string>> Leaderboard::cells(int digits) const {
  std::set<std::string> metrics;
  std::set<std::string> settings;
  for (const Standing& standing : standings) {
    for (const auto& [name, value] : standing.scores) metrics.insert(name);
    for (const auto& [name, value] : standing.settings) settings.insert(name);
  }
  metrics.erase("loss");
  std::vector<std::string> scores{"loss"};
  scores.insert(scores.end(), metrics.begin(), metrics.end());

  std::vector<std::vector<std::string>> rows{{"rank", "trial", "state", "steps_done"}};
  for (const std::string& name : scores) rows.front().push_back("val_" + name);
  rows.front().insert(rows.front().end(), settings.begin(), settings.end());
  rows.front().emplace_back("error");
  for (const Standing& standing : standings) {
    const bool is_scored = !standing.scores.empty();
    std::vector<std::string> row{is_scored ? std::to_string(rows.size()) : "", std::to_string(standing.trial),
                                 to_string(standing.state), is_scored ? std::to_string(standing.steps) : ""};
    for (const std::string& name : scores)
      row.push_back(standing.scores.contains(name) ? fmt::format("{:#.{}g}", standing.scores.at(name), digits)
                                                   : "");
    for (const std::string& name : settings)
      row.push_back(standing.settings.contains(name) ? standing.settings.at(name) : "");
    row.push_back(standing.error);
    rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace shoal::sweep
