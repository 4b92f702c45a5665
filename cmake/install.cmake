# The static library, its headers, and the files that `find_package(narrowgauge)` reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/narrowgauge")

install(TARGETS narrowgauge EXPORT narrowgauge INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" TYPE INCLUDE)
install(EXPORT narrowgauge NAMESPACE narrowgauge:: FILE narrowgauge-targets.cmake
        DESTINATION "${package_folder}")

# A program that builds against one release builds against every later one.
write_basic_package_version_file(narrowgauge-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/narrowgauge-config.cmake"
              "${PROJECT_BINARY_DIR}/narrowgauge-config-version.cmake"
        DESTINATION "${package_folder}")
