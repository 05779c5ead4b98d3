shoal_test(distributed USES nlohmann_json::nlohmann_json shoal_cluster_headers)
foreach(program worker client soak)
  add_executable(test_${program} programs/${program}.cpp)
  target_link_libraries(test_${program} PRIVATE shoal)
  target_compile_options(test_${program} PRIVATE -O0)
endforeach()
target_link_libraries(test_soak PRIVATE ${CMAKE_DL_LIBS})

target_sources(distributed_test PRIVATE ../cli/process.cpp)
target_compile_definitions(distributed_test PRIVATE
  SHOAL_COMMAND="$<TARGET_FILE:shoal_cli>" TEST_WORKER="$<TARGET_FILE:test_worker>"
  TEST_CLIENT="$<TARGET_FILE:test_client>" TEST_SOAK="$<TARGET_FILE:test_soak>")
# The roster's messages are compiled into the library already.
target_include_directories(distributed_test SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/protocols)
target_link_libraries(distributed_test PRIVATE protobuf::libprotobuf)
add_dependencies(distributed_test shoal_cli test_worker test_client test_soak ${SHOAL_MPI_PLUGINS})
