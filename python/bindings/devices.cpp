#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "backends/cuda/environment.h"
#include "bindings.h"
#include "core/parallel.h"
#include "layers/context_impl.h"

namespace narrowgauge::python {
namespace {

void make_context(Context* context, Device device, int threads,
                  std::optional<std::uintptr_t> stream) {
  ContextOptions options = {.threads = threads};
  if (stream) {
    options.stream = reinterpret_cast<Stream>(*stream);
  }
  new (context) Context(device, std::move(options));
}

void bind_cuda_environment(nb::module_& module) {
  nb::class_<cuda::CacheStatus>(module, "CacheStatus")
      .def_prop_ro("folder",
                   [](const cuda::CacheStatus& self) {
                     return self.folder.empty() ? std::nullopt : std::optional(self.folder);
                   })
      .def_ro("entries", &cuda::CacheStatus::entries)
      .def_ro("bytes", &cuda::CacheStatus::bytes)
      .def_ro("writable", &cuda::CacheStatus::writable);

  module.def("cuda_driver_version", [] { return cuda::driver_version().name(); });
  module.def("cuda_device_count", &cuda::device_count);
  module.def("set_nvrtc_folder", &cuda::set_nvrtc_folder);
  module.def("nvrtc_version", [] { return cuda::nvrtc_version().name(); });
  module.def("nvrtc_path", &cuda::nvrtc_path);
  module.def("cache_status", &cuda::cache_status);
}

}  // namespace

void bind_devices(nb::module_& module) {
  bind_cuda_environment(module);
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("free_bytes", [](Device device) { return runtime_of(device).free_bytes(); });

  nb::class_<Device>(module, "Device")
      .def_static("named", &Device::named)
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("is_host", &Device::is_host)
      .def_ro("index", &Device::index);

  nb::class_<Hardware>(module, "Hardware")
      .def_static("of", &Hardware::of, WithoutGil())
      .def_static("named", &Hardware::named)
      .def_ro("name", &Hardware::name)
      .def_ro("processors", &Hardware::processors)
      .def_ro("compute_capability", &Hardware::compute_capability);

  nb::class_<Context>(module, "Context")
      .def("__init__", make_context, nb::arg("device"), nb::arg("threads") = 0,
           nb::arg("stream") = nb::none())
      .def_prop_ro("hardware", [](Context& self) { return self.impl().hardware(); })
      .def("allocate", &Context::allocate)
      .def("copy", &Context::copy, WithoutGil())
      .def("synchronize", &Context::synchronize, WithoutGil());
}

}  // namespace narrowgauge::python
