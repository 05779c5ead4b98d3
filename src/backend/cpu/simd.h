#pragma once

// Chooses the instruction sets that kernels are compiled for. Include it before any Highway header.
//
// Every target compiles each kernel once more, so x86 gets AVX-512, AVX2 and the static baseline only.
// The length-agnostic targets are left out because kernels keep vectors in arrays and structs.

#include <hwy/detect_compiler_arch.h>

#ifdef HWY_TARGETS
#error "Include backend/cpu/simd.h before any Highway header."
#endif

#if HWY_ARCH_X86
// A mask, because each Highway release adds x86 targets under new names.
#define HWY_DISABLED_TARGETS \
  (((1LL << (HWY_HIGHEST_TARGET_BIT_X86 + 1)) - 1) & ~(HWY_AVX3 | HWY_AVX2 | (HWY_BASELINE_TARGETS)))
#else
// Every 64-bit Arm has NEON.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
