# A project of its own, for clang, with only the sources that the parsers need. See scripts/fuzz.
cmake_minimum_required(VERSION 3.25)
project(narrowgauge_fuzzers LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(nlohmann_json REQUIRED CONFIG)
find_package(OpenMP REQUIRED)

add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
include_directories("${root}/include" "${root}/src")
link_libraries(nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

include(parsers.cmake)
add_library(parsers STATIC ${parser_sources})

foreach(target safetensors config readers)
  add_executable(${target} ${target}_fuzzer.cpp)
  target_link_libraries(${target} parsers)
endforeach()
