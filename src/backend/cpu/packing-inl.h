// Copies the operands of a GEMM into the layouts that its micro-kernels read.

#if defined(SHOAL_CPU_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_PACKING_INL_H
#undef SHOAL_CPU_PACKING_INL_H
#else
#define SHOAL_CPU_PACKING_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/cpu/axis.h"
#include "backend/cpu/bf16_kernels.h"
#include "backend/cpu/transpose-inl.h"
#include "base/numeric.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

/// Part of an operand. Its lines are the rows of `a`, or the columns of `b`.
template <class Element>
struct Lines {
  const Element* data;
  Axis starts;
  std::int64_t count;
  Axis terms;
  std::int64_t depth;
};

/// Whether the packed copy has a row for each line, as `a` has, or one for each step along the depth, as `b`.
enum class PackedRows : std::uint8_t { lines, steps };

#if HWY_TARGET == HWY_AVX3
/// All of `first` and then all of `second`, in bf16. Debian's Highway has no target with this instruction.
HWY_INLINE __m512i rounded_natively(Floats first, Floats second) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first.raw), "v"(second.raw));
  return halves;
}
#endif

/// Two terms in each word, rounded to bf16 as `float_to_bf16` does.
template <bool kNatively>
HWY_INLINE Floats paired(Floats first, Floats second) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kNatively) {
    const __m512i places = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23,
                                            7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return Floats{_mm512_castsi512_ps(_mm512_permutexvar_epi16(places, rounded_natively(first, second)))};
  }
#endif
  const hn::RebindToUnsigned<FloatTag> words;
  const auto rounded = [&](Floats x) HWY_ATTR {
    const auto bits = hn::BitCast(words, x);
    const auto to_even =
        hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1U)), hn::Set(words, 0x7FFFU));
    return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(x)), hn::Set(words, 0x7FC00000U),
                          hn::Add(bits, to_even));
  };
  return hn::BitCast(kFloats, hn::Or(hn::And(rounded(second), hn::Set(words, 0xFFFF0000U)),
                                     hn::ShiftRight<16>(rounded(first))));
}

/// The same for terms that lie in order, in two vectors that follow each other.
template <bool kNatively>
HWY_INLINE Floats paired_in_order(Floats early, Floats late) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kNatively) return Floats{_mm512_castsi512_ps(rounded_natively(early, late))};
#endif
  const auto terms = unzip(early, late);
  return paired<false>(terms[0], terms[1]);
}

/// What a packed word holds.
enum class Packing : std::uint8_t { floats, pairs, pairs_natively };

/// Packs a square of lines and words at a time. Its vectors are loaded in whichever direction the operand is
/// contiguous, and transposed if the copy runs in the other. What lies beyond the operand is zero.
template <Packing kPacking, PackedRows kRows, class Element>
class Packer {
 public:
  static constexpr std::int64_t kTerms = kPacking == Packing::floats ? 1 : 2;
  static constexpr bool kNatively = kPacking == Packing::pairs_natively;

  /// Writes `words` words of each line, and may fill the last square. Rows of the copy are `stride` apart.
  static HWY_NOINLINE void pack(const Lines<Element> from, std::int64_t words, float* to,
                                std::int64_t stride) {
    const auto square = [&](std::int64_t line, std::int64_t word) HWY_ATTR {
      float* const corner =
          kRows == PackedRows::lines ? to + line * stride + word : to + word * stride + line;
      const std::int64_t lines = std::min(kLanes, from.count - line);
      const std::int64_t terms = std::clamp(from.depth - kTerms * word, std::int64_t{0}, kTerms * kLanes);
      const bool is_whole = lines == kLanes && terms == kTerms * kLanes;
      if (is_whole && from.terms.is_run(kTerms * word, kLanes) &&
          (kTerms == 1 || from.terms.is_run(kTerms * word + kLanes, kLanes)))
        return along(from, line, kTerms * word, corner, stride);
      if (is_whole && from.starts.is_run(line, lines))
        return across(from, line, kTerms * word, corner, stride);
      at_edge(from, line, lines, kTerms * word, terms, corner, stride);
    };
    // The inner loop follows the operand's memory.
    if (from.count > 1 && from.starts.is_run(0, 2)) {
      for (std::int64_t word = 0; word < words; word += kLanes) {
        for (std::int64_t line = 0; line < from.count; line += kLanes) square(line, word);
      }
    } else {
      for (std::int64_t line = 0; line < from.count; line += kLanes) {
        for (std::int64_t word = 0; word < words; word += kLanes) square(line, word);
      }
    }
  }

 private:
  /// The runs of a square lie too far apart for the hardware to foresee those of the next row of squares. The
  /// GEMM asks for `b` by itself.
  static HWY_INLINE void prefetch(const Element* run) {
    if constexpr (kRows == PackedRows::lines) __builtin_prefetch(run, 0, 2);
  }

  template <PackedRows kLoaded, class Load>
  static HWY_INLINE void write(const Load& load, float* to, std::int64_t stride) {
    const auto store = [=](std::int64_t row, Floats v)
                           HWY_ATTR { hn::StoreU(v, kFloats, to + row * stride); };
    if constexpr (kLoaded == kRows) {
#pragma GCC unroll 4
      for (std::int64_t row = 0; row < kLanes; ++row) store(row, load(row));
    } else {
      transpose_square(kLanes, kLanes, load, store);
    }
  }

  /// For terms that are adjacent, a vector at a time.
  static HWY_INLINE void along(const Lines<Element>& from, std::int64_t line, std::int64_t term, float* to,
                               std::int64_t stride) {
    const Element* const data = from.data + from.terms[term];
    const std::int64_t second = kTerms == 1 ? 0 : from.terms[term + kLanes] - from.terms[term];
    const Axis starts = from.starts;
    const std::int64_t ahead = kLanes * starts.stride();
    write<PackedRows::lines>(
        [=](std::int64_t i) HWY_ATTR __attribute__((always_inline)) {
          const Element* const run = data + starts[line + i];
          prefetch(run + ahead);
          if constexpr (kTerms == 1) {
            return load_widened(run, AllLanes{});
          } else {
            prefetch(run + second + ahead);
            return paired_in_order<kNatively>(load_widened(run, AllLanes{}),
                                              load_widened(run + second, AllLanes{}));
          }
        },
        to, stride);
  }

  /// For lines that are adjacent.
  static HWY_INLINE void across(const Lines<Element>& from, std::int64_t line, std::int64_t term, float* to,
                                std::int64_t stride) {
    const Element* const data = from.data + from.starts[line];
    const Axis terms = from.terms;
    const std::int64_t ahead = kTerms * kLanes * terms.stride();
    write<PackedRows::steps>(
        [=](std::int64_t i) HWY_ATTR __attribute__((always_inline)) {
          prefetch(data + terms[term + kTerms * i] + ahead);
          const Floats first = load_widened(data + terms[term + kTerms * i], AllLanes{});
          if constexpr (kTerms == 1) {
            return first;
          } else {
            prefetch(data + terms[term + 2 * i + 1] + ahead);
            return paired<kNatively>(first, load_widened(data + terms[term + 2 * i + 1], AllLanes{}));
          }
        },
        to, stride);
  }

  /// Gathers what there is of a square into a whole one, and packs that.
  static HWY_NOINLINE void at_edge(const Lines<Element>& from, std::int64_t line, std::int64_t lines,
                                   std::int64_t term, std::int64_t terms, float* to, std::int64_t stride) {
    HWY_ALIGN std::array<float, kTerms * kLanes * kLanes> whole;
    for (std::size_t i = 0; i < whole.size(); i += kLanes) hn::Store(splat(0), kFloats, &whole[i]);
    using Whole = Packer<kPacking, kRows, float>;
    if (from.starts.is_run(line, lines) && lines > 1) {
      for (std::int64_t k = 0; k < terms; ++k) {
        const Element* const run = from.data + from.starts[line] + from.terms[term + k];
        hn::Store(load_widened(run, FirstLanes{lines}), kFloats, &whole[k * kLanes]);
      }
      return Whole::across({whole.data(), 1, kLanes, kLanes, terms}, 0, 0, to, stride);
    }
    const bool is_run = terms > 0 && from.terms.is_run(term, terms);
    for (std::int64_t i = 0; i < lines; ++i) {
      const Element* const start = from.data + from.starts[line + i];
      float* const row = &whole[i * kTerms * kLanes];
      for (std::int64_t k = 0; is_run && k < terms; k += kLanes)
        hn::Store(load_widened(start + from.terms[term] + k, FirstLanes{terms - k}), kFloats, row + k);
      for (std::int64_t k = 0; !is_run && k < terms; ++k) row[k] = widened(start[from.terms[term + k]]);
    }
    Whole::along({whole.data(), kTerms * kLanes, kLanes, 1, terms}, 0, 0, to, stride);
  }

  template <Packing, PackedRows, class>
  friend class Packer;
};

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
