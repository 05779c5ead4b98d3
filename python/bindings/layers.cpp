// Layers, losses and optimizers. Python holds a layer's arrays, and passes them to each call.

#include <cstdint>
#include <tuple>
#include <utility>

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "shoal/lora.h"
#include "shoal/optim.h"

namespace shoal::python {
namespace {

/// A weight and a bias.
using Affine = std::pair<Array, MaybeArray>;
using Pair = std::pair<Array, Array>;
using Size = std::int64_t;

nn::Dense dense_of(const Affine& layer) { return {layer.first, layer.second.value_or(Array())}; }
Affine affine_of(const auto& layer) { return {layer.weight, maybe(layer.bias)}; }

void bind_lora(nb::module_& module) {
  using Adapter = std::tuple<Array, Array, double>;
  module.def(
      "adapted_dense",
      [](const Affine& layer, const Adapter& adapter, const Array& x) {
        nn::Dense dense = dense_of(layer);
        dense.lora = {std::get<0>(adapter), std::get<1>(adapter), std::get<2>(adapter)};
        return dense(x);
      },
      kUnlocked);
  module.def(
      "lora_adapters",
      [](const std::vector<std::pair<std::string, Array>>& weights, const Array& key, Size rank, double alpha,
         const std::vector<std::string>& names) {
        std::vector<nn::Dense> layers;
        layers.reserve(weights.size());
        detail::DenseLayers by_path;
        for (const auto& [path, weight] : weights)
          by_path.emplace_back(path, &layers.emplace_back(dense_of({weight, std::nullopt})));
        detail::add_adapters(by_path, key, {rank, alpha, names});
        std::vector<std::pair<std::string, Adapter>> adapters;
        for (const auto& [path, layer] : by_path) {
          if (const std::optional<nn::LowRank>& lora = layer->lora)
            adapters.emplace_back(path, Adapter{lora->a, lora->b, lora->scale});
        }
        return adapters;
      },
      kUnlocked);
}

void bind_linear(nb::module_& module) {
  module.def("lecun_normal", nn::lecun_normal);
  module.def("normal", nn::normal);
  module.def(
      "init_dense",
      [](const Array& key, Size inputs, Size outputs, const nn::Initializer& initializer, bool bias) {
        return affine_of(nn::Dense::init(key, inputs, outputs, {initializer, bias}));
      },
      kUnlocked);
  module.def("dense", [](const Affine& layer, const Array& x) { return dense_of(layer)(x); }, kUnlocked);
  module.def(
      "init_conv",
      [](const Array& key, Size inputs, Size outputs, const Shape& window, const ConvOptions& options,
         const nn::Initializer& initializer, bool bias) {
        return affine_of(nn::Conv::init(key, inputs, outputs, window, options, {initializer, bias}));
      },
      kUnlocked);
  module.def(
      "conv",
      [](const Affine& layer, const ConvOptions& options, const Array& x) {
        return nn::Conv{layer.first, layer.second.value_or(Array()), options}(x);
      },
      kUnlocked);
  module.def(
      "init_embedding",
      [](const Array& key, Size count, Size width, const nn::Initializer& initializer) {
        return nn::Embedding::init(key, count, width, initializer).table;
      },
      kUnlocked);
  module.def(
      "attend", [](const Array& table, const Array& x) { return nn::Embedding{table}.attend(x); }, kUnlocked);
}

void bind_sequences(nb::module_& module) {
  module.def(
      "init_attention",
      [](const Array& key, Size width, Size heads, const nn::Initializer& initializer, bool bias) {
        const auto layer = nn::MultiHeadAttention::init(key, width, heads, {initializer, bias});
        return std::pair{affine_of(layer.qkv), affine_of(layer.output)};
      },
      kUnlocked);
  module.def(
      "self_attention",
      [](const Affine& qkv, const Affine& output, Size heads, const Array& x, bool causal,
         const MaybeArray& mask) {
        return nn::MultiHeadAttention{dense_of(qkv), dense_of(output), heads}(
            x, {.causal = causal, .mask = mask.value_or(Array())});
      },
      kUnlocked);
  module.def(
      "init_lstm",
      [](const Array& key, Size inputs, Size width) {
        const auto layer = nn::Lstm::init(key, inputs, width);
        return std::pair{affine_of(layer.input), affine_of(layer.recurrent)};
      },
      kUnlocked);
  module.def(
      "lstm",
      [](const Affine& input, const Affine& recurrent, const Array& x, const std::optional<Pair>& state) {
        const nn::Lstm layer{dense_of(input), dense_of(recurrent)};
        const auto [last, outputs] =
            layer(x, state ? nn::Lstm::State{state->first, state->second} : layer.zero_state(x.shape(0)));
        return std::pair{Pair{last.hidden, last.cell}, outputs};
      },
      kUnlocked);
}

void bind_passes(nb::module_& module) {
  nb::class_<nn::Pass>(module, "Pass", "What one forward pass needs besides weights and inputs.")
      .def_static("evaluation", nn::Pass::evaluation)
      .def_static("training", nn::Pass::training, nb::arg("example_keys"), "Takes one key for each example.")
      .def_prop_ro("is_training", &nn::Pass::is_training)
      .def_ro("remat", &nn::Pass::remat, "Asks the model to put each of its blocks under `remat`.")
      .def("next_keys", &nn::Pass::next_keys, kUnlocked, "One new key for each example.");
  module.def(
      "dropout", [](double rate, const Array& x, nn::Pass& pass) { return nn::Dropout{rate}(x, pass); },
      kUnlocked);
  module.def(
      "batch_norm",
      [](const Pair& affine, const Pair& running, double momentum, double epsilon,
         const std::string& axis_name, const Array& x, const nn::Pass& pass, const MaybeArray& mask) {
        nn::BatchNorm layer{
            affine.first, affine.second, running.first, running.second, {momentum, epsilon, axis_name}};
        const Array y = layer(x, pass, mask.value_or(Array()));
        return std::tuple{y, layer.running_mean, layer.running_variance};
      },
      kUnlocked);
  for (const auto& [name, loss] : {std::pair{"cross_entropy", &nn::cross_entropy},
                                   {"squared_error", &nn::squared_error},
                                   {"binary_cross_entropy", &nn::binary_cross_entropy}}) {
    module.def(
        name,
        [call = loss](const Array& prediction, const Array& target, const MaybeArray& mask) {
          const nn::Loss result = call(prediction, target, mask.value_or(Array()));
          return std::tuple{result.sum, result.count, result.metrics};
        },
        kUnlocked);
  }
}

void bind_optimizers(nb::module_& module) {
  using namespace optim;
  nb::class_<Schedule>(module, "Schedule")
      .def(nb::init<double>())
      .def(nb::init<std::function<Array(const Array&)>>())
      .def("__call__", &Schedule::operator(), kUnlocked);
  module.def("linear_schedule", linear_schedule);
  module.def("cosine_decay_schedule", cosine_decay_schedule);
  module.def("warmup_cosine_decay_schedule", warmup_cosine_decay_schedule);
  module.def("exponential_decay", [](double initial, Size steps, double rate, Size begin, bool staircase) {
    return exponential_decay(initial, steps, rate, {begin, staircase});
  });

  nb::class_<Optimizer>(module, "Optimizer")
      .def(nb::init<Optimizer::Init, Optimizer::Update>())
      .def(
          "init", [](const Optimizer& self, const NamedArrays& params) { return self.init(params); },
          kUnlocked)
      .def(
          "update",
          [](const Optimizer& self, const NamedArrays& grads, const State& state, const NamedArrays& params) {
            return self.update(grads, state, params);
          },
          kUnlocked);
  module.def(
      "apply_updates", [](const Array& param, const Array& update) { return apply_updates(param, update); },
      kUnlocked);
  module.def("global_norm", [](const Arrays& leaves) { return global_norm(leaves); }, kUnlocked);
  module.def("chain", chain);
  module.def("clip", optim::clip);
  module.def("clip_by_global_norm", clip_by_global_norm);
  module.def("sgd", [](const Schedule& rate, double momentum, bool nesterov) {
    return sgd(rate, {momentum, nesterov});
  });
  module.def("adagrad",
             [](const Schedule& rate, double initial, double eps) { return adagrad(rate, {initial, eps}); });
  module.def("rmsprop", [](const Schedule& rate, double decay, double eps, double initial_scale,
                           bool eps_in_sqrt, bool centered, double momentum, bool nesterov) {
    return rmsprop(rate, {decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov});
  });
  module.def("adam", [](const Schedule& rate, double b1, double b2, double eps) {
    return adam(rate, {b1, b2, eps});
  });
  module.def("adamw", [](const Schedule& rate, double b1, double b2, double eps, double weight_decay,
                         const std::optional<Mask>& mask) {
    return adamw(rate, {b1, b2, eps, weight_decay, mask.value_or(Mask())});
  });
}

}  // namespace

void bind_layers(nb::module_& module) {
  bind_linear(module);
  bind_lora(module);
  bind_sequences(module);
  bind_passes(module);
  bind_optimizers(module);
}

}  // namespace shoal::python
