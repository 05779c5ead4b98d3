#include <algorithm>
#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "ops/storage.h"
#include "runtime/layout.h"

namespace shoal {
namespace {

// NumPy's defaults.
constexpr std::int64_t kMostElementsInFull = 1000;
constexpr std::int64_t kEdgeItems = 3;

template <class T>
std::function<std::string(std::int64_t)> element_text(const Array& x) {
  return [values = x.to_vector<T>()](std::int64_t index) { return fmt::format("{}", values[index]); };
}

std::function<std::string(std::int64_t)> element_text_by_dtype(const Array& x) {
  if (x.dtype() == DType::f64) return element_text<double>(x);
  if (is_floating(x.dtype())) return element_text<float>(x);
  if (is_integer(x.dtype())) return element_text<std::int64_t>(x);
  return [values = x.to_vector<std::uint8_t>()](std::int64_t index) {
    return values[index] != 0 ? "true" : "false";
  };
}

/// Lays out the nested rows, with each element as `text` gives it.
void append_rows(std::string& out, const detail::Layout& layout, int axis, std::int64_t first,
                 const std::function<std::string(std::int64_t)>& text) {
  if (axis == layout.rank()) {
    out += text(first);
    return;
  }
  const std::int64_t extent = layout.shape[axis];
  const bool shortened = layout.size() > kMostElementsInFull && extent > 2 * kEdgeItems;
  const int inner_axes = layout.rank() - axis - 1;
  const std::string gap = inner_axes == 0 ? " " : std::string(inner_axes, '\n') + std::string(axis + 1, ' ');
  out += '[';
  for (std::int64_t index = 0; index < extent; ++index) {
    if (index > 0) out += gap;
    if (shortened && index == kEdgeItems) {
      out += "..." + gap;
      index = extent - kEdgeItems;
    }
    append_rows(out, layout, axis + 1, first + index * layout.strides[axis], text);
  }
  out += ']';
}

}  // namespace

std::string to_string(const Array& x) {
  if (!x.defined()) return "<undefined>";
  const detail::Type& type = detail::type_of(x);
  if (detail::held_as<detail::Traced>(x) != nullptr) return fmt::format("<tracer {}>", to_string(type));
  if (detail::held_as<detail::Donated>(x) != nullptr) return fmt::format("<donated {}>", to_string(type));
  if (type.size() == 0) return "[]";

  const auto text = element_text_by_dtype(x);
  const detail::Layout layout = detail::Layout::dense(type);
  // A first pass finds the widest element that is shown.
  std::size_t width = 0;
  std::string out;
  append_rows(out, layout, 0, 0, [&](std::int64_t index) {
    width = std::max(width, text(index).size());
    return std::string();
  });
  out.clear();
  append_rows(out, layout, 0, 0,
              [&](std::int64_t index) { return fmt::format("{:>{}}", text(index), width); });
  return out;
}

std::ostream& operator<<(std::ostream& stream, const Array& x) { return stream << to_string(x); }

}  // namespace shoal
