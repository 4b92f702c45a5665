# These libraries are used as headers only, so nothing of them reaches our users' link lines.
function(narrowgauge_use_headers package version target debian_package)
  find_package(${package} ${version} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "narrowgauge needs ${package} ${version} or later. On Debian and Ubuntu, "
                        "install ${debian_package}; elsewhere, add its prefix to CMAKE_PREFIX_PATH.")
  endif()
  get_target_property(directories ${target} INTERFACE_INCLUDE_DIRECTORIES)
  target_include_directories(narrowgauge SYSTEM PRIVATE ${directories})
endfunction()

narrowgauge_use_headers(hwy 1.0.3 hwy::hwy libhwy-dev)
narrowgauge_use_headers(nlohmann_json 3.11 nlohmann_json::nlohmann_json nlohmann-json3-dev)
narrowgauge_use_headers(Eigen3 3.4 Eigen3::Eigen libeigen3-dev)
