# Each program is a source or two, whose `using namespace` clang-tidy would take for a header's in a batch.
set(CMAKE_UNITY_BUILD OFF)

add_executable(fma_peak fma_peak.cpp)
target_include_directories(fma_peak PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fma_peak PRIVATE hwy::hwy fmt::fmt Threads::Threads)

add_executable(user_models user_models.cpp)
target_link_libraries(user_models PRIVATE shoal shoal_tasks_headers)
# These only trace: the work happens in the library.
target_compile_options(user_models PRIVATE -O0)

add_executable(input_pipelines EXCLUDE_FROM_ALL input_pipelines.cpp)
target_link_libraries(input_pipelines PRIVATE shoal fmt::fmt)

add_executable(collectives EXCLUDE_FROM_ALL collectives.cpp)
target_link_libraries(collectives PRIVATE shoal fmt::fmt)

add_executable(job_parts EXCLUDE_FROM_ALL job_parts.cpp)
target_link_libraries(job_parts PRIVATE shoal fmt::fmt)

add_executable(sessions EXCLUDE_FROM_ALL sessions.cpp)
target_link_libraries(sessions PRIVATE shoal shoal_tasks_headers)

if(TARGET gpu_simulator)
  add_executable(gpu_counts EXCLUDE_FROM_ALL gpu_counts.cpp)
  # The simulator comes first, and so stands in front of NVIDIA's libraries.
  target_link_libraries(gpu_counts PRIVATE gpu_simulator shoal fmt::fmt nlohmann_json::nlohmann_json)
  target_compile_options(gpu_counts PRIVATE -O0)
  add_dependencies(gpu_counts plugins)
endif()
