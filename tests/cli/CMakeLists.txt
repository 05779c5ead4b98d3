shoal_test(cli USES nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE SHOAL_COMMAND="$<TARGET_FILE:shoal_cli>")
add_dependencies(cli_test shoal_cli)
