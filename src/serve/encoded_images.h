#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shoal/ensemble.h"

namespace shoal::detail {

/// Turns the image files of one request into a model's pixels, as `shoal predict` would.
class EncodedImages {
 public:
  /// `signature` outlives it.
  explicit EncodedImages(const serve::Signature& signature) : signature_(signature) {}

  /// `text` is a file in base64, in either alphabet. `row` is for errors.
  void append(std::string text, std::int64_t row, std::vector<std::byte>& pixels);

 private:
  /// A small file may hold a huge image, so the size of a request alone does not bound its work.
  static constexpr std::int64_t kMostPixels = std::int64_t{1} << 27;

  const serve::Signature& signature_;
  std::int64_t pixels_left_ = kMostPixels;
};

}  // namespace shoal::detail
