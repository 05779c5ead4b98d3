# `gpu` needs a card, and is skipped without one.
shoal_test(gpu USES op_table shoal_transform_headers)
target_sources(gpu_test PRIVATE ../cli/process.cpp)
target_compile_definitions(gpu_test PRIVATE SHOAL_COMMAND="shoal")
add_dependencies(gpu_test shoal_cli plugins)
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT SHOAL_GPU_SPLIT=4)

if(NOT TARGET shoal_cuda)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(gpu_simulator SHARED ${sources})
# It has the driver's name, in a folder where nothing finds it unasked. In a batch, its sources would not get
# their own .clang-tidy.
set_target_properties(gpu_simulator PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} UNITY_BUILD OFF)
target_include_directories(gpu_simulator PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(gpu_simulator PRIVATE
  SHOAL_COMPILER="${CMAKE_CXX_COMPILER}" SHOAL_ON_HOST="${CMAKE_CURRENT_SOURCE_DIR}/simulator/on_host.cuh")
target_link_libraries(gpu_simulator PRIVATE shoal shoal_base_headers shoal_cuda_headers
  -Wl,--no-as-needed ${SHOAL_cublasLt_LIBRARY} ${SHOAL_cudnn_LIBRARY} ${SHOAL_nvrtc_LIBRARY})

# Simulated kernels are no use to a card, so they have a cache of their own, by what they are made with.
set(makers ${CMAKE_CURRENT_SOURCE_DIR}/simulator/on_host.cuh ${CMAKE_CURRENT_SOURCE_DIR}/simulator/kernels.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${makers})
set(cache $ENV{HOME}/.cache/shoal/simulated)
foreach(maker IN LISTS makers)
  file(MD5 ${maker} digest)
  string(SUBSTRING ${digest} 0 8 digest)
  string(APPEND cache -${digest})
endforeach()

# simulated(<name> <cards> <devices on each> <filter>)
function(simulated name cards split filter)
  add_test(NAME ${name} COMMAND gpu_test --gtest_brief=1 --gtest_filter=${filter})
  set(variables LD_PRELOAD=$<TARGET_FILE:gpu_simulator> SHOAL_KERNEL_CACHE=${cache}
    SIMULATED_CARDS=${cards} SHOAL_GPU_SPLIT=${split})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 1800 ENVIRONMENT "${variables}" ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
endfunction()
simulated(simulated_ops 1 1 Op/*)
simulated(simulated_split_card 1 4 -Op/*)
simulated(simulated_four_cards 4 1 -Op/*)
