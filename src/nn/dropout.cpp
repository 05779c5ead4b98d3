// Random numbers that belong to examples rather than to devices, and the layer that uses them.

#include <utility>

#include "base/fail.h"
#include "shoal/maps.h"
#include "shoal/math.h"
#include "shoal/nn.h"
#include "shoal/random.h"

namespace shoal::nn {

Pass Pass::evaluation() { return Pass(Array()); }

Pass Pass::training(Array example_keys) {
  if (example_keys.dtype() != DType::u32 || example_keys.ndim() != 2 || example_keys.shape(1) != 2) {
    detail::fail(
        "Pass::training: the keys are {} {}, not u32 [examples, 2]. Make them with nn::example_keys.",
        name_of(example_keys.dtype()), to_string(example_keys.shape()));
  }
  return Pass(std::move(example_keys));
}

Array Pass::next_keys() {
  if (!is_training()) {
    detail::fail("Pass::next_keys: an evaluation pass has no random numbers. Check is_training() first.");
  }
  const std::uint32_t draw = draws_++;
  return vmap([draw](const Array& key) { return random::fold_in(key, draw); })(keys_);
}

Array example_keys(const Array& key, const Array& positions) {
  if (!is_integer(positions.dtype()) || positions.ndim() != 1) {
    detail::fail(
        "example_keys: the positions are {} {}. Give one integer per example, such as arange(batch).",
        name_of(positions.dtype()), to_string(positions.shape()));
  }
  return vmap(&random::fold_in, {.in_axes = {kBroadcast, 0}})(key, positions);
}

Array Dropout::operator()(const Array& x, Pass& pass) const {
  if (!(rate >= 0 && rate < 1)) {
    detail::fail("Dropout: the rate is {}. Choose one that is at least 0 and less than 1.", rate);
  }
  if (rate == 0 || !pass.is_training()) return x;

  const Array keys = pass.next_keys();
  if (x.ndim() == 0 || x.shape(0) != keys.shape(0)) {
    detail::fail(
        "Dropout: the input has shape {}, but the pass has {} examples. Keep them on the first axis.",
        to_string(x.shape()), keys.shape(0));
  }
  const Shape example(x.shape().begin() + 1, x.shape().end());
  const Array kept = vmap([&](const Array& key) { return random::bernoulli(key, 1 - rate, example); })(keys);
  return where(kept, x * (1 / (1 - rate)), 0.0);
}

}  // namespace shoal::nn
