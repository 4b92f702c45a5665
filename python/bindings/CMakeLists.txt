find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)

# In split mode the extension uses only the stable ABI, so one wheel serves every Python version.
# It is compiled for speed, not size, because a framework's eager calls pass through it.
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
                    ${binding_sources})
narrowgauge_compile_by_folder(_core ${binding_sources})
# GCC 12 sees a fault that is not there in nanobind's cast of an optional variant.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_core PRIVATE NARROWGAUGE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE narrowgauge)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION narrowgauge COMPONENT python)
else()
  # Beside the package's source, where an editable install finds it.
  set_target_properties(_core PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/narrowgauge)
endif()
