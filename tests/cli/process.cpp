#include "cli/process.h"

#include <array>
#include <chrono>
#include <csignal>
#include <stdexcept>
#include <thread>
#include <utility>

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

namespace shoal::test {
namespace {

constexpr int kPipeBytes = 4096;
constexpr int kCannotStart = 127;
constexpr std::chrono::minutes kPatience{2};

bool limit_file_size(std::optional<std::uint64_t> bytes) {
  const rlimit limit{bytes.value_or(0), bytes.value_or(0)};
  return !bytes || ::setrlimit(RLIMIT_FSIZE, &limit) == 0;
}

}  // namespace

Process::Process(const std::filesystem::path& folder, Words arguments, const Limits& limits) {
  arguments.insert(arguments.begin(), SHOAL_COMMAND);
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  log_pipe_ = ends[0];
  ::fcntl(log_pipe_, F_SETPIPE_SZ, kPipeBytes);
  start(folder, std::move(arguments), ends[1], limits);
}

Process::Process(const std::filesystem::path& folder, Program program) {
  start(folder, std::move(program.words),
        ::open(write_file(output_ / "log", "").c_str(), O_WRONLY | O_CLOEXEC), {});
}

void Process::start(const std::filesystem::path& folder, Words words, int log, const Limits& limits) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const std::filesystem::path out = write_file(output_ / "out", "");
  id_ = ::fork();
  if (id_ == 0) {
    if (::chdir(folder.c_str()) == 0 && ::dup2(::open(out.c_str(), O_WRONLY), STDOUT_FILENO) >= 0 &&
        ::dup2(log, STDERR_FILENO) >= 0 && limit_file_size(limits.file_size)) {
      ::execvp(arguments.front(), arguments.data());
    }
    ::_exit(kCannotStart);
  }
  ::close(log);
  if (id_ < 0) throw std::runtime_error("cannot start a process");
}

Process::~Process() {
  if (id_ > 0) {
    send(SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }
  ::close(log_pipe_);
}

void Process::wait_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("the command did not get there in time: " + (log_pipe_ < 0 ? log() : ""));
    siginfo_t ended{};
    ::waitid(P_PID, static_cast<id_t>(id_), &ended, WEXITED | WNOHANG | WNOWAIT);
    if (ended.si_pid != 0) throw std::runtime_error("the command ended too early: " + finish().err);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Process::send(int signal) const {
  if (id_ <= 0) return;
  ::kill(id_, signal);
  // Until all its threads have stopped, it may still answer.
  siginfo_t change{};
  if (signal == SIGSTOP) ::waitid(P_PID, static_cast<id_t>(id_), &change, WSTOPPED | WEXITED | WNOWAIT);
}

Outcome Process::finish() {
  Outcome outcome;
  std::array<char, kPipeBytes> buffer{};
  for (ssize_t count = 0; (count = ::read(log_pipe_, buffer.data(), buffer.size())) > 0;) {
    outcome.err.append(buffer.data(), static_cast<std::size_t>(count));
  }
  int status = 0;
  ::waitpid(std::exchange(id_, 0), &status, 0);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  if (log_pipe_ < 0) outcome.err = log();
  outcome.out = read_file(output_ / "out");
  return outcome;
}

}  // namespace shoal::test
