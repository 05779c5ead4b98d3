#pragma once

#include <cudnn.h>

#include "backend/cuda/queue.h"
#include "base/fail.h"

namespace shoal::detail::cuda {

inline void check(cudnnStatus_t status, std::string_view call) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail<Error>("{} failed: {}. Set CUDNN_LOGLEVEL_DBG=1 to see why.", call, cudnnGetErrorString(status));
}

struct Cudnn {
  explicit Cudnn(Queue& queue) {
    check(cudnnCreate(&handle), "cudnnCreate");
    check(cudnnSetStream(handle, queue.stream()), "cudnnSetStream");
  }

  cudnnHandle_t handle = nullptr;
};

}  // namespace shoal::detail::cuda
