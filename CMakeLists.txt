cmake_minimum_required(VERSION 3.25)
project(narrowgauge VERSION 0.1.0 LANGUAGES CXX)

option(NARROWGAUGE_TESTS "Build the tests, examples and benchmarks" OFF)
option(NARROWGAUGE_PYTHON "Build the Python extension" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(OpenMP REQUIRED)

# Contraction into FMA would make results depend on the compiler; kernels ask for it by name.
add_compile_options(-Wall -Wextra -ffp-contract=off)

# A project that names neither a build type nor a level would get kernels that are not optimised.
if(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  separate_arguments(release_flags NATIVE_COMMAND "${CMAKE_CXX_FLAGS_RELEASE}")
  add_compile_options("$<$<CONFIG:>:${release_flags}>")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(narrowgauge STATIC ${sources})
add_library(narrowgauge::narrowgauge ALIAS narrowgauge)
target_compile_features(narrowgauge PUBLIC cxx_std_20)
target_include_directories(narrowgauge PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                       PRIVATE src)
target_link_libraries(narrowgauge PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

include(cmake/unity.cmake)
# Each file of the reference has its own `Problem` and `Operands`.
list(FILTER sources EXCLUDE REGEX /src/backends/reference/)
narrowgauge_compile_by_folder(narrowgauge ${sources})

include(cmake/dependencies.cmake)
# Position-independent code would otherwise inline none of its own public functions.
target_compile_options(narrowgauge PRIVATE -fno-semantic-interposition)
include(cmake/cpu_targets.cmake)
include(cmake/device_sources.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(NARROWGAUGE_TESTS)
  enable_testing()
  add_subdirectory(tests)

  file(GLOB benchmark_sources CONFIGURE_DEPENDS benchmarks/*.cpp)
  foreach(source IN LISTS benchmark_sources)
    cmake_path(GET source STEM name)
    add_executable(benchmark_${name} "${source}")
    target_include_directories(benchmark_${name} PRIVATE src)
    target_link_libraries(benchmark_${name} PRIVATE narrowgauge)
  endforeach()
endif()

if(NARROWGAUGE_PYTHON)
  add_subdirectory(python/bindings)
endif()
