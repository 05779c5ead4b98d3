#include "runtime/gpu_plugin.h"

#include <cstdlib>
#include <filesystem>

#include <dlfcn.h>

#include "base/environment.h"
#include "base/fail.h"

namespace shoal::detail {
namespace {

constexpr const char* kDriver = "libcuda.so.1";
constexpr const char* kPlugin = "libshoal_cuda.so";

std::filesystem::path plugin_path() {
  Dl_info own{};
  if (dladdr(reinterpret_cast<void*>(&plugin_path), &own) == 0) return kPlugin;
  return std::filesystem::path(own.dli_fname).replace_filename(kPlugin);
}

}  // namespace

Gpus find_gpus(const GpuOptions& options) {
  if (const std::string platform = environment("SHOAL_PLATFORM"); !platform.empty()) {
    if (platform != "cpu") fail("SHOAL_PLATFORM is \"{}\". Set it to cpu, or unset it.", platform);
    return {.absence = "SHOAL_PLATFORM is cpu. Unset it"};
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"); visible != nullptr && *visible == '\0')
    return {.absence = "CUDA_VISIBLE_DEVICES is empty, which hides every card. Unset it"};
  // Neither library is ever closed: devices live as long as the process.
  if (dlopen(kDriver, RTLD_NOW) == nullptr)
    return {.absence = fmt::format("NVIDIA's driver ({}) is missing. Install it", kDriver)};
  const std::filesystem::path path = plugin_path();
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return {.absence = fmt::format("the plug-in {} is missing. Build Shoal where CUDA, cuDNN and NCCL are "
                                   "installed",
                                   path.string())};
  }
  void* const plugin = dlopen(path.c_str(), RTLD_NOW);
  void* const entry = plugin == nullptr ? nullptr : dlsym(plugin, "shoal_make_gpus");
  if (entry == nullptr) {
    return {.absence =
                fmt::format("the plug-in does not load ({}). Add the folders of CUDA, cuDNN and NCCL to "
                            "LD_LIBRARY_PATH",
                            dlerror())};
  }
  Gpus gpus;
  reinterpret_cast<decltype(&shoal_make_gpus)>(entry)(options, gpus);
  return gpus;
}

}  // namespace shoal::detail
