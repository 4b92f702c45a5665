#include "core/check.h"
#include "layers/context_impl.h"

namespace narrowgauge {

Hardware Hardware::of(Device device) {
  return runtime_of(device).hardware();
}

Hardware Hardware::named(std::string_view name) {
  if (name == "h100") {
    return {.kind = Device::Kind::cuda,
            .name = "NVIDIA H100 80GB HBM3",
            .processors = 132,
            .compute_capability = 90,
            .shared_memory_bytes = 227 * 1024};
  }
  if (name == "a100") {
    return {.kind = Device::Kind::cuda,
            .name = "NVIDIA A100-SXM4-80GB",
            .processors = 108,
            .compute_capability = 80,
            .shared_memory_bytes = 163 * 1024};
  }
  throw InvalidArgument(concat("unknown hardware '", name, "'; choose from h100, a100"));
}

}  // namespace narrowgauge
