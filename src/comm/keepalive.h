#pragma once

#include <chrono>
#include <span>
#include <string>

namespace shoal::detail {

/// Has the kernel probe this process's connections from `own` or to `peers`, and fail those that the network
/// stops carrying for `timeout`. That tells a cut link from a peer that computes for minutes. The addresses
/// are sockaddr bytes, by which the sockets are found, since Gloo keeps them to itself.
void keep_alive(std::span<const std::string> own, std::span<const std::string> peers,
                std::chrono::duration<double> timeout);

}  // namespace shoal::detail
