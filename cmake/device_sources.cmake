# Embeds every file of src/backends/cuda/kernels in the library, for NVRTC to compile at run time.
# The build runs this same file as a script, to write the source that holds them.

if(CMAKE_SCRIPT_MODE_FILE)
  set(entries "")
  foreach(path IN LISTS FILES)
    cmake_path(GET path FILENAME name)
    file(READ "${path}" text)
    string(APPEND entries "    {\"${name}\", R\"device_source(${text})device_source\"sv},\n")
  endforeach()
  file(WRITE "${OUTPUT}" "#include \"backends/cuda/source.h\"

namespace narrowgauge::cuda {

// A literal brings its length; counting so many characters would exceed clang's limit on steps.
using namespace std::string_view_literals;

constexpr SourceFile kFiles[] = {
${entries}};

std::span<const SourceFile> embedded_files() {
  return kFiles;
}

}  // namespace narrowgauge::cuda
")
  return()
endif()

file(GLOB device_files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/backends/cuda/kernels/*")
list(APPEND device_files "${PROJECT_SOURCE_DIR}/src/formats/swizzles.h")
set(embedded_files "${PROJECT_BINARY_DIR}/generated/embedded_files.cpp")
add_custom_command(
  OUTPUT "${embedded_files}"
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${device_files}" "-DOUTPUT=${embedded_files}"
          -P "${CMAKE_CURRENT_LIST_FILE}"
  DEPENDS ${device_files} "${CMAKE_CURRENT_LIST_FILE}"
  COMMENT "Embedding the device sources"
  VERBATIM)
target_sources(narrowgauge PRIVATE "${embedded_files}")
