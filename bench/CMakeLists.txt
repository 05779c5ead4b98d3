add_executable(fma_peak fma_peak.cpp)
target_include_directories(fma_peak PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fma_peak PRIVATE hwy::hwy fmt::fmt Threads::Threads)

add_executable(user_models user_models.cpp ${PROJECT_SOURCE_DIR}/cli/timing.cpp)
target_include_directories(user_models PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(user_models PRIVATE shoal fmt::fmt)
# These only trace: the work happens in the library.
target_compile_options(user_models PRIVATE -O0)

add_executable(input_pipelines EXCLUDE_FROM_ALL input_pipelines.cpp)
target_link_libraries(input_pipelines PRIVATE shoal fmt::fmt)

add_executable(sessions EXCLUDE_FROM_ALL sessions.cpp ${PROJECT_SOURCE_DIR}/cli/timing.cpp)
target_include_directories(sessions PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(sessions PRIVATE shoal fmt::fmt)

add_executable(gpt2_probe EXCLUDE_FROM_ALL gpt2_probe.cpp)
target_link_libraries(gpt2_probe PRIVATE shoal)
