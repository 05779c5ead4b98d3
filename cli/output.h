#pragma once

// Results go to stdout; progress and logs go to stderr.

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shoal::cli {

/// Throws if the text cannot be written, so that a full disk does not pass for a short result.
void print_result(std::string_view text);
/// Never throws: losing a log is no reason to lose a run.
void print_log(std::string_view line);

/// Names and their values, each as JSON text.
using Figures = std::vector<std::pair<std::string, std::string>>;
/// As one JSON object, or as a `name: value` line each.
void print_figures(const Figures& figures, bool json);
std::string json_object(const Figures& figures);
std::string json_text(std::string_view text);
/// A number as JSON text.
std::string figure(double value);

/// "1 thread", "60,000 images".
std::string count_of(std::int64_t count, std::string_view noun);

using TextTable = std::vector<std::vector<std::string>>;
/// In columns, of which the first is aligned left and the others right.
std::string format_table(const TextTable& rows);

/// Lines on a terminal that are drawn over again. Anywhere else it shows nothing.
class LiveText {
 public:
  LiveText();
  LiveText(const LiveText&) = delete;
  LiveText& operator=(const LiveText&) = delete;
  ~LiveText() { show(""); }

  // Both are safe on any thread.
  void show(std::string text);
  /// Prints a line that stays, above the others.
  void log(std::string_view line);

 private:
  void redraw(const std::string& before);

  const bool terminal_;
  std::mutex mutex_;
  std::string text_;
  int lines_ = 0;
};

/// A bar on a terminal, and a line every few seconds anywhere else.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { end_bar(); }

  void start(std::int64_t done, std::int64_t total);
  void update(std::int64_t step, double loss);
  /// Prints a line without running into the bar.
  void log(std::string_view line);

 private:
  using Clock = std::chrono::steady_clock;

  void draw(double fraction, const std::string& text);
  void end_bar();

  bool terminal_;
  bool bar_visible_ = false;
  std::int64_t first_ = 0, total_ = 0;
  Clock::time_point started_, shown_;
  /// Of the steps since the last output.
  double loss_sum_ = 0, loss_count_ = 0;
};

}  // namespace shoal::cli
