#pragma once

#include <functional>

namespace shoal::detail {

/// Starts `work` at once, on an idle thread or else a new one, so it may block. It must not throw.
void run_on_spare_thread(std::function<void()> work);

}  // namespace shoal::detail
