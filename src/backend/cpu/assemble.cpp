// Kernels that put arrays together without arithmetic: concatenate, pad and iota.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/strided.h"
#include "base/numeric.h"
#include "runtime/assembly.h"

namespace shoal::detail::cpu {
namespace {

/// Writes the dense `source` to the places that `target` describes within `destination`.
void place(const Team& team, const std::byte* source, const Layout& target, std::byte* destination) {
  const std::int64_t stride = target.strides.back();
  visit_size(target.dtype, [&]<class T>(T /*tag*/) {
    Ranges::of_tasks(team, target.size(), 1).run(team, [&](Range range) {
      for_each_run(target, range.begin, range.size(),
                   [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
                     const T* from = reinterpret_cast<const T*>(source) + range.begin + done;
                     T* to = reinterpret_cast<T*>(destination) + target.offset + offset;
                     if (stride == 1) {
                       std::memcpy(to, from, length * sizeof(T));
                     } else {
                       for (std::int64_t i = 0; i < length; ++i) to[i * stride] = from[i];
                     }
                   });
    });
  });
}

class Assemble final : public Kernel {
 public:
  explicit Assemble(const KernelSpec& spec) : assembly_(spec), output_(spec.outputs[0]) {}

  void run(const KernelCall& call) const override {
    if (assembly_.filler) fill(call, *assembly_.filler);
    for (std::size_t i = 0; i < assembly_.places.size(); ++i)
      place(call.context.team, call.inputs[i], assembly_.places[i], call.outputs[0]);
  }

 private:
  void fill(const KernelCall& call, std::uint64_t filler) const {
    visit_size(output_.dtype, [&]<class T>(T value) {
      std::memcpy(&value, &filler, sizeof(T));
      Ranges::of_tasks(call.context.team, output_.size(), 1).run(call.context.team, [&](Range range) {
        T* const output = call.output<T>(0);
        const T element = value;
#pragma omp simd
        for (std::int64_t i = range.begin; i < range.end; ++i) output[i] = element;
      });
    });
  }

  Assembly assembly_;
  Type output_;
};

class Iota final : public Kernel {
 public:
  explicit Iota(const KernelSpec& spec) : type_(spec.outputs[0]) {}

  void run(const KernelCall& call) const override {
    visit_size(type_.dtype, [&]<class T>(T zero) {
      std::iota(call.output<T>(0), call.output<T>(0) + type_.size(), zero);
    });
  }

 private:
  Type type_;
};

const Registration kConcatenate({.op = "concatenate", .bind = bind_kernel<Assemble>});
const Registration kPad({.op = "pad", .bind = bind_kernel<Assemble>});
const Registration kIota({.op = "iota", .bind = bind_kernel<Iota>});

}  // namespace
}  // namespace shoal::detail::cpu
