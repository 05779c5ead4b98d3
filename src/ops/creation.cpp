#include <utility>

#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

const Op& kIota = define_op({
    .name = "iota",
    .infer =
        [](const Attributes& attributes, const Types& /*inputs*/) {
          const std::int64_t count = attributes.integer("count");
          return Types{with_shape({std::in_range<std::int32_t>(count) ? DType::i32 : DType::i64}, {count})};
        },
    .accepts = takes_none,
});

}  // namespace
}  // namespace detail

Array full(const Shape& shape, const Array& value, DType dtype) {
  return broadcast_to(astype(value, dtype), shape);
}
Array zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }
Array ones(const Shape& shape, DType dtype) { return full(shape, 1, dtype); }
Array zeros_like(const Array& x) { return zeros(x.shape(), x.dtype()); }
Array ones_like(const Array& x) { return ones(x.shape(), x.dtype()); }

Array arange(std::int64_t count, DType dtype) {
  if (count < 0) detail::fail("arange: the count {} is negative. Use 0 or more.", count);
  return astype(detail::call(detail::kIota, {{"count", count}}, {}), dtype);
}

Array one_hot(const Array& indices, std::int64_t classes, DType dtype) {
  if (classes < 0) detail::fail("one_hot: the class count {} is negative. Use 0 or more.", classes);
  return astype(expand_dims(indices, -1) == arange(classes), dtype);
}

}  // namespace shoal
