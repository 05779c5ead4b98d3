#include "train/objective.h"

#include "base/fail.h"

namespace shoal::detail {
namespace {

void check_scalar(std::string_view name, const Array& value) {
  if (!value.defined())
    fail("the loss has no {}. Return nn::Loss{{sum, count}}, as nn::cross_entropy does.", name);
  if (value.ndim() != 0) {
    fail("the loss's {} has shape {}, but must be a scalar. Sum it over the examples.", name,
         to_string(value.shape()));
  }
}

}  // namespace

void check_source(std::int64_t size, bool readable) {
  if (size < 1) fail("the source has {} examples. Pass one with at least 1.", size);
  if (!readable) fail("the source has no `read` function. Set one, or use data::from_arrays.");
}

Arrays read_examples(const data::Source<Arrays>& source, data::Indices indices) {
  Arrays leaves = source.read(indices);
  for (const Array& leaf : leaves) {
    if (leaf.ndim() == 0 || leaf.shape(0) != std::ssize(indices)) {
      fail("the source was asked for {} examples and gave an array of shape {}. Return one row per index.",
           indices.size(), to_string(leaf.shape()));
    }
  }
  return leaves;
}

nn::Loss compute_loss(const Objective& objective, Arrays& model, const Arrays& batch, nn::Pass pass) {
  nn::Loss loss = objective.loss(model, batch, pass);
  check_scalar("sum", loss.sum);
  check_scalar("count", loss.count);
  for (const auto& [name, value] : loss.metrics) check_scalar(fmt::format("metric \"{}\"", name), value);
  return loss;
}

}  // namespace shoal::detail
