#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "support/files.h"

namespace shoal::test {

using Words = std::vector<std::string>;

struct Outcome {
  /// The exit status, or minus the signal that killed the process.
  int status = 0;
  std::string out, err;
};

struct Limits {
  /// In bytes. A write past it fails as on a full disk.
  std::optional<std::uint64_t> file_size{};
};

/// Any program on the PATH, with its arguments.
struct Program {
  Words words;
};

/// The `shoal` command, running in `folder`. Its stderr is a small pipe that only `finish` reads, so one that
/// logs enough cannot end before a test has signalled it.
class Process {
 public:
  Process(const std::filesystem::path& folder, Words arguments, const Limits& limits = {});
  /// Its stderr goes to a file instead, which `log` reads.
  Process(const std::filesystem::path& folder, Program program);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Kills the process if it still runs.
  ~Process();

  /// Throws if the process ends first, or after two minutes.
  void wait_until(const std::function<bool()>& condition);
  void send(int signal) const;
  [[nodiscard]] std::string log() const { return read_file(output_ / "log"); }
  /// Its stdout so far.
  [[nodiscard]] std::string output() const { return read_file(output_ / "out"); }
  Outcome finish();

 private:
  void start(const std::filesystem::path& folder, Words words, int log, const Limits& limits);

  ScratchFolder output_;
  pid_t id_ = 0;
  int log_pipe_ = -1;
};

}  // namespace shoal::test
