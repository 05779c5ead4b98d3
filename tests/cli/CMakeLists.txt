shoal_test(cli USES nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE SHOAL_COMMAND="$<TARGET_FILE:shoal_cli>"
  SHOAL_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
add_dependencies(cli_test shoal_cli)
