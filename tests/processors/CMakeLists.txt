shoal_test(processors USES ZLIB::ZLIB)

add_test(NAME processors_avx2 COMMAND processors_test --gtest_brief=1)
set_tests_properties(processors_avx2 PROPERTIES TIMEOUT 900
  ENVIRONMENT "SHOAL_CPU_DEVICES=3;CUDA_VISIBLE_DEVICES=;SHOAL_CPU_ISA=avx2")
