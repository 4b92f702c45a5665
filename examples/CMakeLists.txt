# Builds the C++ examples against an installed narrowgauge:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(narrowgauge_examples LANGUAGES CXX)

find_package(narrowgauge 0.1 REQUIRED)

foreach(example generate linear moe)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE narrowgauge::narrowgauge)
endforeach()
