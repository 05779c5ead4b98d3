#pragma once

// For kernel files that are compiled once per instruction set. Include it before any Highway header.

#include "backend/cpu/registry.h"
#include "backend/cpu/simd.h"

/// A `KernelEntry::bind` that calls the best version of `function`, which HWY_EXPORT has listed.
#define SHOAL_BIND_BEST(function) [](const KernelSpec& spec) { return HWY_DYNAMIC_DISPATCH(function)(spec); }
