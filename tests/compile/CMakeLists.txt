shoal_test(compile USES shoal_compile_headers)
