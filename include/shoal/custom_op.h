#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shoal/array.h"

namespace shoal {

struct ArraySpec {
  DType dtype = DType::f32;
  Shape shape{};
};

namespace detail {
struct Op;
void check_element_type(DType actual, DType asked);
}  // namespace detail

/// A host kernel's view of one array: dense, row-major, and valid during the call.
template <class Byte>
struct HostView {
  /// Throws unless T is the array's dtype.
  template <class T>
  [[nodiscard]] auto values() const {
    detail::check_element_type(spec.dtype, dtype_of<T>());
    using Element = std::conditional_t<std::is_const_v<Byte>, const T, T>;
    return std::span<Element>(reinterpret_cast<Element*>(bytes.data()), bytes.size() / sizeof(T));
  }

  ArraySpec spec;
  std::span<Byte> bytes;
};
using HostInputs = std::vector<HostView<const std::byte>>;
using HostOutputs = std::vector<HostView<std::byte>>;

struct CustomOpDefinition {
  /// Unique in the process.
  std::string name;
  /// The outputs for these inputs. Throw InvalidArgument to refuse them.
  std::function<std::vector<ArraySpec>(const std::vector<ArraySpec>& inputs)> infer;
  /// Writes every output element. It is called on several devices' threads at once.
  std::function<void(const HostInputs& inputs, const HostOutputs& outputs)> kernel;
  /// One cotangent per input, written in ordinary ops; `Array()` stands for zero. Optional.
  std::function<Arrays(const Arrays& inputs, const Arrays& outputs, const Arrays& cotangents)> vjp{};
  /// Set it if the kernel does more than compute: calls are then never dropped, merged or reordered.
  bool has_effects = false;
};

/// An op of your own. It works under every transform; vmap runs it in a loop. The definition is kept until
/// the process ends.
class CustomOp {
 public:
  explicit CustomOp(CustomOpDefinition definition);
  Arrays operator()(const Arrays& inputs) const;

 private:
  const detail::Op* op_;
};

}  // namespace shoal
