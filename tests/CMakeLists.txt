find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED CONFIG)

set(NARROWGAUGE_TEST_FOLDERS . CACHE STRING "The folders of tests/ that are built")
list(TRANSFORM NARROWGAUGE_TEST_FOLDERS APPEND /*.cpp OUTPUT_VARIABLE test_patterns)

# One executable, so that it can be carried to a machine with a GPU as a single file.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS ${test_patterns})
list(FILTER test_sources EXCLUDE REGEX "_fuzzer\\.cpp$")
add_executable(narrowgauge_tests ${test_sources})
target_include_directories(narrowgauge_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(narrowgauge_tests PRIVATE
  narrowgauge GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json)
# The library does the heavy work; optimising test code further only lengthens the build.
target_compile_options(narrowgauge_tests PRIVATE -O1)

function(add_filtered_test name filter)
  add_test(NAME ${name} COMMAND narrowgauge_tests --gtest_brief=1 "--gtest_filter=${filter}")
endfunction()

add_filtered_test(units "-*Cases.cpu_*:*Cases.cuda_*")
add_filtered_test(cases_cuda "*Cases.cuda_*")
foreach(isa portable avx2 avx512 avx512-vnni)
  add_filtered_test(cases_cpu_${isa} "*Cases.cpu_*")
  set_tests_properties(cases_cpu_${isa} PROPERTIES ENVIRONMENT NARROWGAUGE_CPU_ISA=${isa}
                                                   SKIP_REGULAR_EXPRESSION "this CPU lacks")
endforeach()
if(CMAKE_CROSSCOMPILING)
  # An emulator would spend much of its time on the few products that are named "large".
  add_filtered_test(cases_cpu_emulated "*Cases.cpu_*-MatmulCases.cpu_large_*")
endif()

# These see only the public headers, as a user's program does.
foreach(example generate linear moe)
  add_executable(example_${example} "${PROJECT_SOURCE_DIR}/examples/${example}.cpp")
  target_link_libraries(example_${example} PRIVATE narrowgauge::narrowgauge)
endforeach()
add_test(NAME example_linear COMMAND example_linear)
add_test(NAME example_moe COMMAND example_moe)

# scripts/fuzz runs these. Linking them here to the same sources shows when that list is stale.
include(fuzz/parsers.cmake)
add_library(parsers STATIC ${parser_sources})
narrowgauge_compile_by_folder(parsers ${parser_sources})
set_target_properties(parsers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(parsers PUBLIC -O0)
target_include_directories(parsers PUBLIC ../include ../src)
target_link_libraries(parsers PUBLIC nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
file(GLOB fuzzer_sources CONFIGURE_DEPENDS fuzz/*_fuzzer.cpp)
foreach(source IN LISTS fuzzer_sources)
  cmake_path(GET source STEM fuzzer)
  add_library(${fuzzer} MODULE "${source}")
  target_link_libraries(${fuzzer} PRIVATE parsers)
  target_link_options(${fuzzer} PRIVATE LINKER:--no-undefined)
endforeach()
