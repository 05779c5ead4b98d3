#include "backend/cuda/compiler.h"

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <random>
#include <sstream>

#include <nvrtc.h>

#include "base/environment.h"
#include "base/fail.h"
#include "base/text.h"

namespace shoal::detail::cuda {
namespace {

namespace fs = std::filesystem;

void check(nvrtcResult result, std::string_view call) {
  if (result != NVRTC_SUCCESS)
    fail<Error>("{} failed: {}. Check that NVRTC is installed whole.", call, nvrtcGetErrorString(result));
}

// As on the CPU: without contraction an op rounds the same whatever it is fused with, and tiny numbers are 0.
// NVRTC's own cache would only hold a second copy.
constexpr std::array kOptions{"--std=c++17", "--device-as-default-execution-space", "--fmad=false",
                              "--ftz=true", "--no-cache"};

std::string compile(const std::string& source, const std::string& target) {
  const auto destroy = [](nvrtcProgram own) { nvrtcDestroyProgram(&own); };
  nvrtcProgram made = nullptr;
  check(nvrtcCreateProgram(&made, source.c_str(), "shoal.cu", 0, nullptr, nullptr), "nvrtcCreateProgram");
  const std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, decltype(destroy)> program(made);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());
  std::size_t size = 0;
  if (const nvrtcResult result = nvrtcCompileProgram(made, static_cast<int>(options.size()), options.data());
      result != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(made, &size), "nvrtcGetProgramLogSize");
    std::string log(size, '\0');
    check(nvrtcGetProgramLog(made, log.data()), "nvrtcGetProgramLog");
    fail<Error>(
        "NVRTC cannot compile a kernel with {}: {}. Build Shoal with a CUDA that knows this card.\n{}",
        target, nvrtcGetErrorString(result), log.c_str());
  }
  check(nvrtcGetCUBINSize(made, &size), "nvrtcGetCUBINSize");
  std::string code(size, '\0');
  check(nvrtcGetCUBIN(made, code.data()), "nvrtcGetCUBIN");
  return code;
}

/// Empty if the user has no such place.
fs::path cache_folder() {
  if (std::string chosen = environment("SHOAL_KERNEL_CACHE"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty())
    return fs::path(caches) / "shoal/kernels";
  const std::string home = environment("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache/shoal/kernels";
}

std::string digest(std::string_view bytes) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(bytes));
}

/// A file holds its whole key, a digest of the code, and the code. Any other content counts as a miss.
std::optional<std::string> load(const fs::path& file, const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string content = std::move(stream).str();
  const std::size_t start = key.size() + digest("").size();
  if (content.size() <= start) return std::nullopt;
  std::string code = content.substr(start);
  return content.starts_with(key + digest(code)) ? std::optional(std::move(code)) : std::nullopt;
}

/// The rename is atomic, so readers see no half of a file. A cache that cannot be written only costs time.
void store(const fs::path& file, const std::string& key, const std::string& code) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  std::random_device random;
  const fs::path partial = fmt::format("{}.{:x}{:x}.partial", file.string(), random(), random());
  const bool written =
      (std::ofstream(partial, std::ios::binary) << key << digest(code) << code << std::flush).good();
  if (written) fs::rename(partial, file, error);
  if (!written || error) fs::remove(partial, error);
}

}  // namespace

std::string machine_code(const std::string& source, int architecture) {
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const fs::path folder = cache_folder();
  if (folder.empty()) return compile(source, target);
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor), "nvrtcVersion");
  const std::string key = fmt::format("shoal kernel 1, NVRTC {}.{} {} {}\n{}\n", major, minor,
                                      join(kOptions, std::identity(), " "), target, source);
  const fs::path file = folder / digest(key);
  if (std::optional<std::string> code = load(file, key)) return std::move(*code);
  std::string code = compile(source, target);
  store(file, key, code);
  return code;
}

}  // namespace shoal::detail::cuda
