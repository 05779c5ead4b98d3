shoal_test(mesh LABELS sanitize)
target_include_directories(mesh_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
