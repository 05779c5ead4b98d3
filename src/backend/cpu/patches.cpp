#include "backend/cpu/patches.h"

#include <algorithm>

#include "backend/cpu/scratch.h"
#include "backend/cpu/tiling.h"

namespace shoal::detail::cpu {
namespace {

// Each patch packs the weights anew, which a few hundred steps repay.
constexpr std::int64_t kStepsOfSeveralImages = 384;
constexpr std::int64_t kStepsOfBand = 1024;

}  // namespace

Patches::Patches(std::int64_t images, const Walk& y, const Walk& x, std::int64_t channels)
    : y_(y),
      x_(x),
      channels_(channels),
      bands_(y.steps, kStepsOfBand / std::max<std::int64_t>(x.steps, 1)),
      images_(images, kStepsOfSeveralImages / std::max<std::int64_t>(y.steps * x.steps, 1)),
      height_(y.span(bands_.longest())),
      row_size_(x.span(x.steps) * channels) {}

Patches::Patch Patches::part_of(Patch patch, std::int64_t index, std::int64_t count) {
  const auto cut = [](Range whole, std::int64_t part, std::int64_t parts) {
    return Range{whole.begin + whole.size() * part / parts, whole.begin + whole.size() * (part + 1) / parts};
  };
  // Parts are whole images, or else bands of one image.
  const std::int64_t images = patch.images.size();
  if (count <= images) return {cut(patch.images, index, count), patch.band};
  const std::int64_t bands = count / images;
  if (index >= images * bands) return {};
  return {cut(patch.images, index / bands, images), cut(patch.band, index % bands, bands)};
}

void Patches::stage(const float* source, const Patch& patch, Range rows, float* staged) const {
  // The part of a staged row that comes from the image.
  const std::int64_t begin = std::clamp<std::int64_t>(-x_.first * channels_, 0, row_size_);
  const std::int64_t end = std::clamp((x_.extent - x_.first) * channels_, begin, row_size_);
  const std::int64_t last = std::min(rows.end, patch.images.size() * height_);
  if (rows.begin >= last) return;
  const std::int64_t lines = y_.span(patch.band.size());
  // With few channels, a division for each row would take as long as its copy.
  std::int64_t image = patch.images.begin + rows.begin / height_;
  for (std::int64_t row = rows.begin, line = rows.begin % height_; row < last; ++row, ++line) {
    if (line == height_) {
      line = 0;
      ++image;
    }
    if (line >= lines) continue;
    float* const to = staged + row * row_size_;
    const std::int64_t y = patch.band.begin * y_.stride + y_.first + line;
    if (y < 0 || y >= y_.extent || begin == end) {
      std::fill_n(to, row_size_, 0.0F);
      continue;
    }
    std::fill_n(to, begin, 0.0F);
    std::copy_n(source + (((image * y_.extent + y) * x_.extent + x_.first) * channels_ + begin), end - begin,
                to + begin);
    std::fill(to + end, to + row_size_, 0.0F);
  }
}

Patches::Staging::Staging(const Patches& patches, const float* source, const Team& team)
    : patches_(patches), source_(source) {
  const std::int64_t size = patches.staged_size();
  if (!takes_passes(team, patches.count(), patches.count() * size)) return;
  all_ = reinterpret_cast<float*>(team_scratch(patches.count() * size * sizeof(float)));
  const Ranges rows = Ranges::of_tasks(team, patches.images_.longest() * patches.height_, patches.row_size_);
  team.parallel_for(patches.count() * rows.count(), [&](std::int64_t task) {
    const std::int64_t index = task / rows.count();
    patches.stage(source, patches[index], rows[task % rows.count()], all_ + index * size);
  });
}

const float* Patches::Staging::of(std::int64_t index, const Patch& part) const {
  if (all_ != nullptr) {
    const Patch whole = patches_[index];
    return all_ + index * patches_.staged_size() +
           patches_.window_offset(part.images.begin - whole.images.begin, part.band.begin - whole.band.begin,
                                  0);
  }
  auto* const staged = reinterpret_cast<float*>(thread_scratch(patches_.staged_size() * sizeof(float)));
  patches_.stage(source_, part, {0, part.images.size() * patches_.height_}, staged);
  return staged;
}

void Patches::for_each_step(std::int64_t rows, std::int64_t columns,
                            FunctionRef<void(std::int64_t, std::int64_t, std::int64_t)> visit) const {
  for (std::int64_t image = 0; image < images_.longest(); ++image) {
    for (std::int64_t y = 0; y < std::min(rows, bands_.longest()); ++y) {
      for (std::int64_t x = 0; x < columns; ++x) visit(image, y, x);
    }
  }
}

}  // namespace shoal::detail::cpu
