#include "kernels/harness.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <deque>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <utility>

#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/instruction.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/simd.h"
#include "base/denormals.h"
#include "base/numeric.h"
#include "base/task_clock.h"
#include "base/worker.h"

// The choice of instruction sets has to come before Highway.
#include <hwy/targets.h>

namespace shoal::test {

namespace cpu = detail::cpu;
using detail::Attributes;
using detail::fail;
using detail::FlushDenormals;
using detail::kAlignment;
using detail::Kernel;
using detail::KernelSpec;
using detail::Layout;
using detail::round_up;
using detail::RunContext;
using detail::Team;
using detail::Type;
using detail::Types;
using detail::visit_dtype;
using detail::Worker;

namespace {

using Bytes = std::vector<std::byte>;

/// Bytes with all bits set, between two runs of memory that catch stray accesses.
class FencedBuffer {
 public:
  explicit FencedBuffer(std::size_t size) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t usable = round_up(size + 1, page);
    void* const start =
        mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) fail<Error>("cannot map {} bytes", usable + page);
    mapping_ = {static_cast<std::byte*>(start), usable + page};
    std::memset(start, 0xFF, usable);
    if (mprotect(mapping_.data() + usable, page, PROT_NONE) != 0) fail<Error>("cannot protect a page");
    bytes_ = mapping_.subspan(usable - size, size);
  }
  FencedBuffer(const FencedBuffer&) = delete;
  FencedBuffer& operator=(const FencedBuffer&) = delete;
  ~FencedBuffer() {
    EXPECT_TRUE(std::all_of(mapping_.data(), bytes_.data(), [](std::byte b) { return b == std::byte{0xFF}; }))
        << "a kernel wrote before its buffer";
    munmap(mapping_.data(), mapping_.size());
  }

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
};

/// Where each element lies, counted from the lowest address.
std::vector<Index> positions_of(const Layout& layout) {
  std::vector<Index> positions{0};
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const Index stride = layout.strides[axis];
    const Index start = stride < 0 ? (1 - layout.shape[axis]) * stride : 0;
    std::vector<Index> finer;
    for (const Index position : positions) {
      for (Index i = 0; i < layout.shape[axis]; ++i) finer.push_back(position + start + i * stride);
    }
    positions = std::move(finer);
  }
  return positions;
}

struct Encoded {
  Bytes bytes;
  std::size_t first_element = 0;
};

Encoded encode(const Tensor& tensor) {
  const std::vector<Index> positions = positions_of(tensor.layout);
  if (positions.empty()) return {};
  return visit_dtype(tensor.layout.dtype, [&]<class T>(T) {
    Encoded result{Bytes((std::ranges::max(positions) + 1) * sizeof(T), std::byte{0xFF}),
                   positions[0] * sizeof(T)};
    for (Index i = 0; i < tensor.size(); ++i) {
      const auto value = static_cast<T>(tensor[i]);
      std::memcpy(&result.bytes[positions[i] * sizeof(T)], &value, sizeof(T));
    }
    return result;
  });
}

/// Describes the first element that is off.
std::optional<std::string> find_mismatch(const Bytes& bytes, const Tensor& expected, double tolerance) {
  return visit_dtype(expected.layout.dtype, [&]<class T>(T element) -> std::optional<std::string> {
    for (Index i = 0; i < expected.size(); ++i) {
      std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
      const auto got = static_cast<double>(element);
      const double want = expected[i];
      const double allowed =
          std::is_integral_v<T> || std::isinf(want) ? 0 : tolerance * std::max(1.0, std::abs(want));
      if (got == want || std::abs(got - want) <= allowed || (std::isnan(got) && std::isnan(want))) continue;
      return fmt::format("element {} is {}, expected {}", i, got, want);
    }
    return std::nullopt;
  });
}

/// The outputs of one run. If `overwritten` is given, the first output takes that input's memory.
std::vector<Bytes> execute(const Kernel& kernel, const std::vector<Encoded>& inputs, const Types& outputs,
                           const Team& team, std::optional<std::size_t> overwritten = {}) {
  std::deque<FencedBuffer> buffers;
  std::vector<const std::byte*> input_pointers;
  for (const Encoded& input : inputs) {
    std::byte* const data = buffers.emplace_back(input.bytes.size()).data();
    std::ranges::copy(input.bytes, data);
    input_pointers.push_back(data + input.first_element);
  }
  std::vector<std::byte*> output_pointers;
  for (const Type& output : outputs) output_pointers.push_back(buffers.emplace_back(output.bytes()).data());
  if (overwritten) output_pointers[0] = buffers[*overwritten].data();
  std::byte* const scratch = buffers.emplace_back(round_up(kernel.scratch_bytes(), kAlignment)).data();

  const WaitLimit wait{};
  const RunContext context{team, wait};
  {
    const FlushDenormals like_the_workers;
    kernel.run({input_pointers, output_pointers, scratch, context});
  }
  std::vector<Bytes> results;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    results.emplace_back(output_pointers[i], output_pointers[i] + outputs[i].bytes());
  }
  return results;
}

std::optional<std::string> find_fault(const Kernel& kernel, const KernelSpec& spec,
                                      const std::vector<Encoded>& inputs, const std::vector<Tensor>& expected,
                                      double tolerance, const std::vector<Bytes>& alone) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (const auto mismatch = find_mismatch(alone[i], expected[i], tolerance))
      return fmt::format("in output {}, {}", i, *mismatch);
  }
  static Worker first("first helper");
  static Worker second("second helper");
  if (execute(kernel, inputs, spec.outputs, Team({&first, &second})) != alone)
    return "a team gives other bits";
  if (const detail::TaskClock finest(true); execute(kernel, inputs, spec.outputs, Team()) != alone)
    return "the finest tasks give other bits";
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool fits = spec.inputs[i].is_dense() && inputs[i].bytes.size() == spec.outputs[0].bytes();
    if (fits && kernel.can_overwrite(i, 0) && execute(kernel, inputs, spec.outputs, Team(), i) != alone) {
      return fmt::format("overwriting input {} gives other bits", i);
    }
  }
  return std::nullopt;
}

/// Limits Highway to one instruction set while it lives.
class LimitedTo {
 public:
  explicit LimitedTo(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  LimitedTo(const LimitedTo&) = delete;
  LimitedTo& operator=(const LimitedTo&) = delete;
  ~LimitedTo() { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace

Tensor::Tensor(const Shape& shape, DType dtype, std::vector<double> elements)
    : layout(Layout::dense({dtype, shape})), values(std::move(elements)) {
  values.resize(element_count(shape));
}

Tensor Tensor::strided(const Shape& strides) const {
  Tensor result = *this;
  result.layout.strides = strides;
  const std::vector<Index> positions = positions_of(result.layout);
  std::vector<double> memory(positions.empty() ? 0 : std::ranges::max(positions) + 1);
  for (Index i = 0; i < size(); ++i) memory[positions[i]] = values[i];
  for (Index i = 0; i < size(); ++i) result[i] = memory[positions[i]];
  return result;
}

Tensor random_floats(const Shape& shape, unsigned seed, DType dtype) {
  constexpr Index kSteps = 1 << 20;
  Tensor result = random_integers(shape, seed, dtype, -kSteps, kSteps);
  for (double& value : result.values) value /= kSteps;
  return result;
}

Tensor random_integers(const Shape& shape, unsigned seed, DType dtype, Index low, Index high) {
  std::mt19937_64 generator(seed);
  Tensor result(shape, dtype);
  for (double& value : result.values)
    value = static_cast<double>(low + static_cast<Index>(generator() % (high - low + 1)));
  return result;
}

::testing::AssertionResult computes(const std::string& op, const Attributes& attributes,
                                    const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected,
                                    double tolerance) {
  const detail::KernelEntry* const entry = cpu::find_kernel(op);
  if (entry == nullptr) return ::testing::AssertionFailure() << op << " has no kernel";
  KernelSpec spec{op, attributes, {}, {}};
  Types types;
  std::vector<Encoded> encoded;
  std::string call = op;
  for (const Tensor& input : inputs) {
    call += " " + to_string(input.layout);
    if (!input.layout.is_dense() &&
        (entry->reads_strided == nullptr || !entry->reads_strided(types.size(), input.layout))) {
      return ::testing::AssertionFailure() << call << ": the strides are refused";
    }
    spec.inputs.push_back(input.layout);
    types.push_back({input.layout.dtype, input.layout.shape});
    encoded.push_back(encode(input));
  }
  for (const Tensor& output : expected) spec.outputs.push_back({output.layout.dtype, output.layout.shape});
  if (entry->supports != nullptr && !entry->supports(attributes, types))
    return ::testing::AssertionFailure() << call << " is declined";

  std::set<std::string_view> dispatched;
  std::vector<Bytes> with_widest;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    const LimitedTo limit(target);
    if (!dispatched.insert(cpu::instruction_set()).second)
      return ::testing::AssertionFailure() << "the library does not switch to " << hwy::TargetName(target);
    const detail::KernelPtr kernel = entry->bind(spec);
    const std::vector<Bytes> alone = execute(*kernel, encoded, spec.outputs, Team());
    if (with_widest.empty()) with_widest = alone;
    // The baseline has no FMA, and products in bf16 use whatever instructions there are.
    if (cpu::instruction_set() != "baseline" && attributes.find("operands") == nullptr &&
        alone != with_widest)
      return ::testing::AssertionFailure() << call << " gives other bits on " << hwy::TargetName(target);
    if (const auto fault = find_fault(*kernel, spec, encoded, expected, tolerance, alone)) {
      return ::testing::AssertionFailure() << call << " on " << hwy::TargetName(target) << ": " << *fault;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace shoal::test
