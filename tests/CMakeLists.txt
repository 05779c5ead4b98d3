find_package(GTest REQUIRED)
# With it, the tests draw no token into the developer's home folder.
string(RANDOM LENGTH 32 loopback_token)

# shoal_test(<name> [SOURCES <pattern>] [LABELS <labels>...] [USES <libraries>...] [LAUNCHER <command>...])
#
# Builds the sources of the calling folder into bin/<name>_test, which CTest runs as one test, on the CPU.
function(shoal_test name)
  cmake_parse_arguments(TEST "" "SOURCES" "LABELS;USES;LAUNCHER" ${ARGN})
  if(NOT TEST_SOURCES)
    set(TEST_SOURCES *.cpp)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${TEST_SOURCES})
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE shoal GTest::gmock_main ${TEST_USES})
  # The work happens in the library, and unoptimised tests compile in half the time.
  target_compile_options(${name}_test PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${TEST_LAUNCHER} ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:${name}_test> --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES
    LABELS "${TEST_LABELS}" TIMEOUT 900 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests
    ENVIRONMENT "SHOAL_CPU_DEVICES=8;CUDA_VISIBLE_DEVICES=;SHOAL_LOOPBACK_TOKEN=${loopback_token}")
endfunction()

# shoal_pytest(<name>)
#
# Runs pytest on the calling folder as one test, with this build's module and command.
function(shoal_pytest name)
  if(NOT SHOAL_BUILD_PYTHON)
    return()
  endif()
  add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 900 ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;CXX=${CMAKE_CXX_COMPILER}")
endfunction()

file(GLOB suites CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*/CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
