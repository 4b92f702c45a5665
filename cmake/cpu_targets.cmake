# The sources in src/backends/cpu/simd are compiled once for each instruction set, into a namespace
# of its name. The library's own pass over them gives the portable set; the others are added here.
#
# No -m flag is passed: Highway raises the target of our functions alone, so the linker cannot pick
# an AVX-512 copy of a standard library function for a CPU without it.
file(GLOB simd_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/backends/cpu/simd/*.cpp")

function(narrowgauge_add_instruction_set name)
  set(objects narrowgauge_${name})
  add_library(${objects} OBJECT ${simd_sources})
  # Most of the time goes into parsing the intrinsics, so do that once.
  set_target_properties(${objects} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                              EXPORT_COMPILE_COMMANDS OFF)
  target_compile_definitions(${objects} PRIVATE NARROWGAUGE_ISA=${name} ${ARGN})
  target_include_directories(${objects} PRIVATE $<TARGET_PROPERTY:narrowgauge,INCLUDE_DIRECTORIES>)
  target_link_libraries(${objects} PRIVATE OpenMP::OpenMP_CXX)
  target_sources(narrowgauge PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  narrowgauge_add_instruction_set(avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
  narrowgauge_add_instruction_set(avx512 HWY_BASELINE_TARGETS=HWY_AVX3)
  # Highway's own VNNI target also needs VBMI, which Cascade Lake lacks.
  narrowgauge_add_instruction_set(avx512_vnni HWY_BASELINE_TARGETS=HWY_AVX3 NARROWGAUGE_VNNI)
endif()
