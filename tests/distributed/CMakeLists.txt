shoal_test(distributed USES nlohmann_json::nlohmann_json shoal_cluster_headers)
add_executable(test_worker programs/worker.cpp)
target_link_libraries(test_worker PRIVATE shoal)
target_compile_options(test_worker PRIVATE -O0)

target_sources(distributed_test PRIVATE ../cli/process.cpp)
target_compile_definitions(distributed_test PRIVATE
  SHOAL_COMMAND="$<TARGET_FILE:shoal_cli>" TEST_WORKER="$<TARGET_FILE:test_worker>")
# The roster's messages are compiled into the library already.
target_include_directories(distributed_test SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/protocols)
target_link_libraries(distributed_test PRIVATE protobuf::libprotobuf)
add_dependencies(distributed_test shoal_cli test_worker)
