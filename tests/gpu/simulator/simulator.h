#pragma once

// Stands in for NVIDIA's driver, and for the calls of its libraries that need a card, so that the plug-in
// runs unchanged on the host. It is strict where a card would be unforgiving: the host cannot touch device
// memory, a card cannot touch the host's or another's, and a stream does nothing until it is waited for.

#include <cstddef>
#include <functional>
#include <string>

#include <cuda.h>

namespace shoal::simulator {

/// Ends the process: the plug-in has done what would crash or corrupt on a card.
[[noreturn]] void refuse(const std::string& what);

/// That of the calling thread's context.
int current_card();
/// Refuses while the calling thread captures a graph.
void check_not_capturing(const char* call);

/// Whether a test has asked that graphs and cuBLASLt's algorithms be declined.
bool is_declining();

/// Where the host keeps `bytes` of the memory of `card`.
std::byte* locate(int card, const void* address, std::size_t bytes);
bool is_device_address(const void* address);

template <class T>
T* locate_as(int card, const void* address, std::size_t count) {
  return reinterpret_cast<T*>(locate(card, address, count * sizeof(T)));
}

/// `work` runs later, on the stream's card, and again for as long as it answers that it is not done.
void enqueue(CUstream stream, std::function<bool()> work);

}  // namespace shoal::simulator
