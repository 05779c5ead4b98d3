#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "shoal/data.h"
#include "shoal/detail/slow_progress.h"

namespace shoal::detail {

/// The same examples. If a pass over them is slow, `log` gets lines such as "Validating: 40%.", with
/// `activity` in front. This process is one of `readers` that share the pass.
template <class Batch>
data::Source<Batch> with_progress(data::Source<Batch> source, const char* activity,
                                  const data::ProgressLog& log, int readers = 1) {
  source.read = [read = std::move(source.read), size = source.size, activity, readers,
                 progress = std::make_shared<SlowProgress>(log),
                 done = std::make_shared<std::atomic<std::int64_t>>()](data::Indices indices) {
    const std::int64_t before = done->fetch_add(std::ssize(indices) * readers);
    // Some figures take a second pass.
    progress->report(
        [&] { return std::string(activity) + ": " + std::to_string(before % size * 100 / size) + "%."; });
    return read(indices);
  };
  return source;
}

}  // namespace shoal::detail
