shoal_test(mesh LABELS sanitize)
target_include_directories(mesh_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
if(SHOAL_SANITIZE)
  # These run the same code again on every mesh, which would take minutes there.
  set_property(TEST mesh APPEND PROPERTY ENVIRONMENT "GTEST_FILTER=-*LearnsAlike*:*/lstm:*/own")
endif()
