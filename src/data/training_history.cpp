// The file is a line with the version, the number of runs, and for each run two lists of digests: of what it
// trained on, and of what it held out. A list is its length and its elements. All are little-endian 64-bit
// words.

#include "shoal/training_history.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "base/fail.h"
#include "data/permutation.h"
#include "io/file.h"

namespace shoal::data {
namespace {

using detail::File;
using TakeWord = std::function<void(std::uint64_t)>;

constexpr std::string_view kHistoryHeader = "shoal examples 1\n";
constexpr std::size_t kDigestBytes = sizeof(std::uint64_t);
constexpr std::size_t kDigestsPerPiece = 8192;
/// Each comparison reads the whole history, and takes 16 bytes of memory for each of these.
constexpr std::size_t kDigestsPerComparison = std::size_t{4} << 20;
constexpr std::int64_t kExamplesPerRead = 32;
/// Shorter passages recur in unrelated texts.
constexpr std::int64_t kPassage = 64;

/// Zeros at the end do not count, since they may be padding, whose length depends on the other examples.
std::uint64_t digest_bytes(std::span<const std::byte> bytes, std::uint64_t digest) {
  while (!bytes.empty() && bytes.back() == std::byte{0}) bytes = bytes.first(bytes.size() - 1);
  for (std::size_t at = 0; at < bytes.size(); at += kDigestBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(kDigestBytes, bytes.size() - at));
    digest = detail::mix(digest ^ word);
  }
  return detail::mix(digest + bytes.size());
}

std::vector<std::byte> element_bytes(const Array& x) {
  std::vector<std::byte> bytes(x.nbytes());
  x.read(x.dtype(), bytes);
  return bytes;
}

void for_each_example_digest(const Source<Examples>& source, const TakeWord& take) {
  for (std::int64_t first = 0; first < source.size; first += kExamplesPerRead) {
    std::vector<std::int64_t> indices(std::min(kExamplesPerRead, source.size - first));
    std::ranges::generate(indices, [next = first]() mutable { return next++; });
    const Examples batch = source.read(indices);
    const std::array fields{element_bytes(batch.inputs), element_bytes(batch.targets)};
    for (std::size_t row = 0; row < indices.size(); ++row) {
      std::uint64_t digest = 0;
      for (const std::span<const std::byte> field : fields) {
        const std::size_t width = field.size() / indices.size();
        digest = digest_bytes(field.subspan(row * width, width), digest);
      }
      take(digest);
    }
  }
}

/// The targets of a text, once each and in order. A window starts `stride` examples after the one that it
/// follows: 1 where they are consecutive, and their length where there is one at every offset.
void for_each_target(const Source<Examples>& source, std::int64_t stride, const TakeWord& take) {
  constexpr std::size_t kWindowsPerRead = 128;
  const std::int64_t end = source.size > 0 ? source.size - 1 + stride : 0;
  for (std::int64_t wanted = 0; wanted < end;) {
    std::vector<std::int64_t> indices;
    for (std::int64_t next = wanted; next < end && indices.size() < kWindowsPerRead; next += stride)
      indices.push_back(std::min(next, source.size - 1));
    const Examples windows = source.read(indices);
    const std::vector<std::int32_t> targets = windows.targets.to_vector<std::int32_t>();
    const std::vector<std::byte> mask =
        windows.mask.defined() ? element_bytes(windows.mask) : std::vector<std::byte>();
    const std::int64_t length = windows.targets.shape(1);
    for (std::int64_t row = 0; row < std::ssize(indices); ++row, wanted += stride) {
      for (std::int64_t at = row * length + wanted - indices[row]; at < (row + 1) * length; ++at) {
        if (mask.empty() || mask[at] != std::byte{0}) take(targets[at]);
      }
    }
  }
}

/// A digest for every `spacing`-th passage and for the last one, from a rolling polynomial hash.
void for_each_passage_digest(const Source<Examples>& source, std::int64_t stride, std::int64_t spacing,
                             const TakeWord& take) {
  constexpr std::uint64_t kBase = 0x9e3779b97f4a7c15;
  std::uint64_t oldest_factor = 1;
  for (std::int64_t i = 0; i < kPassage; ++i) oldest_factor *= kBase;
  std::array<std::uint64_t, kPassage> recent{};
  std::uint64_t digest = 0;
  std::int64_t count = 0;
  for_each_target(source, stride, [&](std::uint64_t token) {
    std::uint64_t& slot = recent[count++ % kPassage];
    digest = digest * kBase - slot * oldest_factor;
    slot = detail::mix(token);
    digest += slot;
    if (count >= kPassage && count % spacing == 0) take(digest);
  });
  if (count > kPassage && count % spacing != 0) take(digest);
}

/// The digests of some data, by position, to look those of a run up in.
class DigestIndex {
 public:
  explicit DigestIndex(std::vector<std::uint64_t> digests) : digests_(std::move(digests)), sorted_(digests_) {
    std::ranges::sort(sorted_);
  }

  /// Marks each position that is at most `before` before, or `after` after, one whose digest is in `list`.
  /// The first digest here is at `first`.
  void mark_near_matches(const std::function<void(const TakeWord&)>& list, std::int64_t first,
                         std::int64_t before, std::int64_t after, std::vector<bool>& near) const {
    std::vector<bool> listed(sorted_.size());
    list([&](std::uint64_t digest) {
      const std::size_t place = place_of(digest);
      if (place < sorted_.size() && sorted_[place] == digest) listed[place] = true;
    });
    near.resize(first + std::ssize(digests_) + after);
    std::int64_t next = 0;
    for (std::int64_t position = first; position < first + std::ssize(digests_); ++position) {
      if (!listed[place_of(digests_[position - first])]) continue;
      for (next = std::max(next, position - before); next <= position + after; ++next) near[next] = true;
    }
  }

 private:
  [[nodiscard]] std::size_t place_of(std::uint64_t digest) const {
    return std::ranges::lower_bound(sorted_, digest) - sorted_.begin();
  }

  std::vector<std::uint64_t> digests_, sorted_;
};

}  // namespace

TrainingHistory TrainingHistory::open(const std::filesystem::path& file) {
  const auto stored = std::make_shared<File>(File::open_to_read(file));
  std::string header(kHistoryHeader.size(), '\0');
  stored->read(std::as_writable_bytes(std::span(header)));
  if (header != kHistoryHeader && header.starts_with(kFileKind.start) && header.back() != '\0')
    detail::fail("{} is of a later format. Use a newer Shoal.", file.string());
  const auto require = [&](bool is_sound) {
    if (!is_sound) detail::fail<DataLoss>("{} is damaged. Restore it from a copy.", file.string());
  };
  require(header == kHistoryHeader);
  std::uint64_t offset = header.size();
  const auto read_count = [&] {
    std::array<std::uint64_t, 1> count{};
    require(stored->size() - offset >= kDigestBytes);
    stored->read_at(offset, std::as_writable_bytes(std::span(count)));
    offset += kDigestBytes;
    require(count.front() <= (stored->size() - offset) / kDigestBytes);
    return count.front();
  };
  const auto read_list = [&]() -> Digests {
    const std::uint64_t count = read_count();
    const std::uint64_t start = offset;
    offset += count * kDigestBytes;
    return [stored, start, count](const TakeWord& take) {
      for (std::uint64_t done = 0; done < count; done += kDigestsPerPiece) {
        std::vector<std::uint64_t> piece(std::min<std::uint64_t>(kDigestsPerPiece, count - done));
        stored->read_at(start + done * kDigestBytes, std::as_writable_bytes(std::span(piece)));
        std::ranges::for_each(piece, take);
      }
    };
  };
  TrainingHistory history;
  for (std::uint64_t left = read_count(); left > 0; --left)
    history.runs_.push_back({read_list(), read_list()});
  require(offset == stored->size());
  return history;
}

void TrainingHistory::save(const std::filesystem::path& file) const {
  detail::replace_file(check_output(file, kFileKind), [&](File& output) {
    const auto write_count = [&](std::uint64_t count) { output.write(std::as_bytes(std::span(&count, 1))); };
    const auto write_list = [&](const Digests& digests) {
      const std::uint64_t start = output.size();
      write_count(0);
      std::vector<std::uint64_t> piece;
      const auto flush = [&] {
        output.write(std::as_bytes(std::span(piece)));
        piece.clear();
      };
      digests([&](std::uint64_t digest) {
        piece.push_back(digest);
        if (piece.size() == kDigestsPerPiece) flush();
      });
      flush();
      const std::uint64_t end = output.size();
      output.seek(start);
      write_count((end - start) / kDigestBytes - 1);
      output.seek(end);
    };
    output.write(detail::bytes_of(kHistoryHeader));
    write_count(runs_.size());
    for (const Run& run : runs_) {
      write_list(run.trained);
      write_list(run.held_out);
    }
  });
}

void TrainingHistory::add_run(const Source<Examples>& training, const Source<Examples>& validation,
                              std::int64_t window) {
  const auto digests_of = [window](const Source<Examples>& source, std::int64_t stride) -> Digests {
    return [=](const TakeWord& take) {
      window == 0 ? for_each_example_digest(source, take)
                  : for_each_passage_digest(source, stride, kPassage, take);
    };
  };
  runs_.push_back({digests_of(training, window), digests_of(validation, 1)});
}

void TrainingHistory::drop_last_run() {
  if (!runs_.empty()) runs_.pop_back();
}

std::vector<bool> TrainingHistory::trained_on(const Source<Examples>& validation, std::int64_t window) const {
  std::vector<bool> trained(validation.size);
  if (runs_.empty()) return trained;
  // A position is an example, or a token of a text.
  const std::int64_t rest = window == 0 ? 0 : kPassage - 1;
  std::vector<std::vector<bool>> seen(runs_.size());
  std::vector<std::vector<bool>> held_out(runs_.size());
  std::vector<std::uint64_t> digests;
  std::int64_t compared = 0;
  const auto compare = [&] {
    const std::int64_t first = std::exchange(compared, compared + std::ssize(digests));
    const DigestIndex index(std::exchange(digests, {}));
    for (std::size_t run = 0; run < runs_.size(); ++run) {
      // A shared stretch of text may reach almost a passage beyond the whole passages in it, at both ends.
      index.mark_near_matches(runs_[run].trained, first, rest, 2 * rest, seen[run]);
      index.mark_near_matches(runs_[run].held_out, first, 0, rest, held_out[run]);
    }
  };
  const auto collect = [&](std::uint64_t digest) {
    digests.push_back(digest);
    if (digests.size() == kDigestsPerComparison) compare();
  };
  window == 0 ? for_each_example_digest(validation, collect)
              : for_each_passage_digest(validation, 1, 1, collect);
  compare();
  for (std::size_t run = 0; run < runs_.size(); ++run) {
    for (std::int64_t position = 0; compared > 0 && position < compared + rest; ++position) {
      if (seen[run][position] && !held_out[run][position])
        trained[position / std::max<std::int64_t>(window, 1)] = true;
    }
  }
  return trained;
}

std::uint64_t digest_of(const Arrays& arrays) {
  std::uint64_t digest = 0;
  for (const Array& x : arrays) digest = digest_bytes(element_bytes(x), digest);
  return digest;
}

}  // namespace shoal::data
