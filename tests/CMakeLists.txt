find_package(GTest REQUIRED)

# One executable, so that it can be carried to a machine with a GPU as a single file.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(narrowgauge_tests ${test_sources})
target_include_directories(narrowgauge_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(narrowgauge_tests PRIVATE
  narrowgauge GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json)
# The library does the heavy work; optimising test code only lengthens the build.
target_compile_options(narrowgauge_tests PRIVATE -O1)

add_test(NAME all COMMAND narrowgauge_tests --gtest_brief=1)
