// Kernels that put arrays together without arithmetic: concatenate, pad and iota.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/strided.h"
#include "base/numeric.h"

namespace shoal::detail::cpu {
namespace {

/// Writes the dense `source` to the places that `target` describes within `destination`.
void place(const Team& team, const std::byte* source, const Layout& target, std::byte* destination) {
  const std::int64_t stride = target.strides.back();
  visit_size(target.dtype, [&]<class T>(T /*tag*/) {
    Ranges(target.size(), kTaskElements).run(team, [&](Range range) {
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

class Concatenate final : public Kernel {
 public:
  explicit Concatenate(const KernelSpec& spec) {
    const std::int64_t axis = spec.attributes.integer("axis");
    Layout target = Layout::dense(spec.outputs[0]);
    for (const Layout& input : spec.inputs) {
      target.shape = input.shape;
      targets_.push_back(target.collapsed());
      target.offset += input.shape[axis] * target.strides[axis];
    }
  }

  void run(const KernelCall& call) const override {
    for (std::size_t i = 0; i < targets_.size(); ++i)
      place(call.context.team, call.inputs[i], targets_[i], call.outputs[0]);
  }

 private:
  std::vector<Layout> targets_;
};

class Pad final : public Kernel {
 public:
  explicit Pad(const KernelSpec& spec)
      : size_(spec.outputs[0].size()), target_(Layout::dense(spec.outputs[0])) {
    encode_number(spec.attributes.number("value"), target_.dtype, &filler_);
    target_.shape = spec.inputs[0].shape;
    for (int axis = 0; axis < target_.rank(); ++axis) {
      target_.offset += spec.attributes.integers("before")[axis] * target_.strides[axis];
      target_.strides[axis] *= spec.attributes.integers("gaps")[axis] + 1;
    }
    target_ = target_.collapsed();
  }

  void run(const KernelCall& call) const override {
    visit_size(target_.dtype, [&]<class T>(T value) {
      std::memcpy(&value, &filler_, sizeof(T));
      T* output = call.output<T>(0);
#pragma omp simd
      for (std::int64_t i = 0; i < size_; ++i) output[i] = value;
    });
    place(call.context.team, call.inputs[0], target_, call.outputs[0]);
  }

 private:
  std::int64_t size_;
  Layout target_;
  std::uint64_t filler_ = 0;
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

const Registration kConcatenate({.op = "concatenate", .bind = bind_kernel<Concatenate>});
const Registration kPad({.op = "pad", .bind = bind_kernel<Pad>});
const Registration kIota({.op = "iota", .bind = bind_kernel<Iota>});

}  // namespace
}  // namespace shoal::detail::cpu
