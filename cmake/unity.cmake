# Over half of a small file's compile time goes into headers, so a folder is compiled as one unit.
# The private names of its files must therefore differ.
option(NARROWGAUGE_UNITY "Compile each folder as one unit; OFF rebuilds one file sooner" ON)

function(narrowgauge_compile_by_folder target)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${NARROWGAUGE_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, in which private types would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
