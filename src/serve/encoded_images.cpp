#include "serve/encoded_images.h"

#include <algorithm>

#include <boost/beast/core/detail/base64.hpp>

#include "base/fail.h"

namespace shoal::detail {
namespace {

std::string decode_base64(std::string text, std::int64_t row) {
  namespace base64 = boost::beast::detail::base64;
  std::erase_if(text, [](char letter) { return letter == '\n' || letter == '\r' || letter == '='; });
  std::ranges::replace(text, '-', '+');
  std::ranges::replace(text, '_', '/');
  std::string bytes(text.size(), '\0');
  const auto [written, read] = base64::decode(bytes.data(), text.data(), text.size());
  if (read != text.size())
    fail("row {}: \"b64\" is not base64 from character {} on. Send the file's bytes alone in it.", row, read);
  bytes.resize(written);
  return bytes;
}

}  // namespace

void EncodedImages::append(std::string text, std::int64_t row, std::vector<std::byte>& pixels) {
  const Shape& shape = signature_.shape;
  if (signature_.dtype != DType::u8 || !signature_.inputs.empty() || shape.size() != 3 ||
      (shape[2] != 1 && shape[2] != 3))
    fail("row {} is a file, but the model takes no grey or RGB image of bytes. Send lists of numbers.", row);
  pixels_left_ -= shape[0] * shape[1];
  if (pixels_left_ < 1)
    fail("row {}: the images have more than the limit of {} pixels in all. Send fewer at a time.", row,
         kMostPixels);
  const Array image = data::decode_image(decode_base64(std::move(text), row), static_cast<int>(shape[2]),
                                         fmt::format("row {}", row), {signature_.white_level, pixels_left_});
  pixels_left_ -= image.shape(0) * image.shape(1);
  const Array fitted = data::fit_image(image, shape[0], shape[1], signature_.fit);
  pixels.resize(pixels.size() + fitted.nbytes());
  fitted.read(DType::u8, std::span(pixels).last(fitted.nbytes()));
}

}  // namespace shoal::detail
