#include "base/fail.h"
#include "models/first_weights.h"
#include "shoal/math.h"
#include "shoal/model_family.h"
#include "shoal/random.h"

namespace shoal::detail {

models::Network first_weights(const Array& key, const models::Spec& spec) {
  const models::Family& family = models::find_family(spec.kind);
  models::Keys keys(key);
  models::Network network = family.init(keys, spec);
  if (spec.lora.rank == 0) return network;
  nn::LoraOptions lora = spec.lora;
  if (lora.layers.empty()) lora.layers = family.lora_layers;
  return network.architecture().adapted(tree_leaves(network), keys.next(), lora);
}

}  // namespace shoal::detail

namespace shoal::models {

Array Keys::next() { return random::fold_in(key_, drawn_++); }

Network Network::init(const Array& key, const Spec& spec) {
  validate(spec);
  return detail::first_weights(key, spec);
}

Network Network::merged() const { return architecture().merged(tree_leaves(leaves_)); }

const Architecture& Network::architecture() const {
  if (!architecture_) detail::fail("the Network is empty. Make one with Network::init.");
  return *architecture_;
}

Array Network::operator()(const Array& inputs, nn::Pass& pass) {
  const bool reads_text = architecture().spec().reads_text();
  if (reads_text && (!is_integer(inputs.dtype()) || inputs.ndim() != 2)) {
    detail::fail("{}: the input is {} {}. Give integer tokens as [batch, time].", kind_,
                 name_of(inputs.dtype()), to_string(inputs.shape()));
  }
  const bool has_pixels = !reads_text && inputs.dtype() == DType::u8;
  Arrays leaves = tree_leaves(leaves_);
  Array outputs =
      architecture_->forward(leaves, has_pixels ? astype(inputs, DType::f32) * (1.0 / 255) : inputs, pass);
  leaves_ = tree_unflatten(std::move(leaves_), std::move(leaves));
  return outputs;
}

Array Network::operator()(const Array& inputs, nn::Pass& pass) const {
  if (pass.is_training() && architecture().has_state())
    detail::fail("{} changes its state in a training pass. Let the loss take a Network&, without const.",
                 kind_);
  Network copy = *this;
  return copy(inputs, pass);
}

}  // namespace shoal::models
