#include "backend/cuda/check.h"

#include "base/fail.h"
#include "base/log.h"

namespace shoal::detail::cuda {
namespace {

std::string failure(CUresult result, std::string_view call) {
  const char* text = nullptr;
  if (cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "an unknown error";
  return fmt::format("CUDA's {} failed: {} ({}).", call, text, static_cast<int>(result));
}

}  // namespace

void check(CUresult result, std::string_view call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    fail<OutOfMemory>("{} Free some of the card's memory, or lower SHOAL_GPU_MEMORY_FRACTION.",
                      failure(result, call));
  fail<Error>("{} See what nvidia-smi says of the card, or use CPU devices.", failure(result, call));
}

void check_quietly(CUresult result, std::string_view call) noexcept {
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED) log_or_default({})(failure(result, call));
}

}  // namespace shoal::detail::cuda
