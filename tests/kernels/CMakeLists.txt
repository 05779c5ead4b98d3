shoal_test(kernels LABELS sanitize USES shoal_backend_cpu_headers hwy::hwy shoal_simd_loops)
