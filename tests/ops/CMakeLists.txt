# Under TSan this suite would take longer than all others together, and `kernels` covers the threads that it uses.
if(SHOAL_SANITIZE STREQUAL "thread")
  shoal_test(ops)
else()
  shoal_test(ops LABELS sanitize)
endif()
# Every element that the suite draws or compares passes through this file.
set_source_files_properties(tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)

# The same binary has to be right on processors with narrower vectors.
foreach(set avx2 baseline)
  add_test(NAME ops_${set} COMMAND ops_test --gtest_brief=1)
  set_tests_properties(ops_${set} PROPERTIES TIMEOUT 900
    ENVIRONMENT "SHOAL_CPU_DEVICES=8;CUDA_VISIBLE_DEVICES=;SHOAL_CPU_ISA=${set}")
endforeach()
