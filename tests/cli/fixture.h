#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <sstream>
#include <string>

#include <gmock/gmock.h>

#include "cli/process.h"
#include "support/results.h"

namespace shoal::test {

/// Runs commands in a folder that holds `images/` and `text.txt`.
class Command : public ::testing::Test {
 protected:
  static constexpr std::uint32_t kSide = 8;
  static constexpr std::uint32_t kClasses = 4;
  static constexpr std::uint32_t kTestImages = 70;

  Command() {
    write_images("images/train", 200);
    write_images("images/t10k", kTestImages);
    std::string text;
    for (int i = 0; i < 60; ++i) text += "a shoal swims über\n";
    write_file(folder / "text.txt", text);
  }

  /// Image i is of class i % kClasses, and has a bright row there.
  void write_images(const std::string& prefix, std::uint32_t count, std::uint32_t side = kSide) const {
    std::minstd_rand noise(count);
    std::string pixels;
    std::string labels;
    for (std::uint32_t image = 0; image < count; ++image) {
      labels.push_back(static_cast<char>(image % kClasses));
      for (std::uint32_t pixel = 0; pixel < side * side; ++pixel) {
        pixels.push_back(static_cast<char>(noise() % 64 + (pixel / side == image % kClasses ? 192 : 0)));
      }
    }
    write_file(folder / (prefix + "-images-idx3-ubyte"), idx_file({count, side, side}, pixels));
    write_file(folder / (prefix + "-labels-idx1-ubyte"), idx_file({count}, labels));
  }

  static Words words(const std::string& line) {
    std::istringstream stream(line);
    return {std::istream_iterator<std::string>(stream), {}};
  }

  /// In the background, with a log to read.
  [[nodiscard]] std::unique_ptr<Process> start(const std::string& line) const {
    Words command = words(line);
    command.insert(command.begin(), SHOAL_COMMAND);
    return std::make_unique<Process>(folder.path(), Program{command});
  }

  /// Fish whose size and mass follow from their length.
  void write_table(const std::string& name, int rows) const {
    std::string text = "Length,water,mass,size\n";
    for (int row = 0; row < rows; ++row) {
      const double length = 1 + row * 37 % 101 * 0.08;
      text += std::to_string(length) + (row % 3 == 0 ? ",sea," : ",lake,") +
              std::to_string(1000 + 100 * length) + (length > 5 ? ",<b>big</b>\n" : ",small\n");
    }
    write_file(folder / name, text);
  }

  [[nodiscard]] Outcome attempt(const std::string& line, const Limits& limits = {}) const {
    return Process(folder.path(), words(line), limits).finish();
  }

  /// Expects success.
  Outcome run(const std::string& line) {
    Outcome outcome = attempt(line);
    EXPECT_EQ(outcome.status, 0) << line << '\n' << outcome.err;
    return outcome;
  }

  [[nodiscard]] bool same_file(const std::string& name, const std::string& run,
                               const std::string& other) const {
    return read_result(folder / run / name) == read_result(folder / other / name);
  }

  ScratchFolder folder;
};

}  // namespace shoal::test
