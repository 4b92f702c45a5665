# Sets `parser_sources` to those of the library that the fuzzers link.
cmake_path(SET source_folder NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../../src")
set(patterns checkpoint/*.cpp core/*.cpp formats/*.cpp layers/arguments.cpp layers/rope.cpp
  model/decoder_config.cpp model/families/*.cpp)
list(TRANSFORM patterns PREPEND "${source_folder}/")
file(GLOB_RECURSE parser_sources CONFIGURE_DEPENDS ${patterns})
