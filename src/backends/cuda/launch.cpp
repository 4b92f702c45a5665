#include "backends/cuda/launch.h"

#include <array>

#include "backends/cuda/gpu.h"
#include "backends/cuda/recording.h"

namespace narrowgauge::cuda {
namespace {

std::array<unsigned, 3> extents_of(const Grid& grid, std::string_view kernel) {
  constexpr std::int64_t kMaxX = 0x7FFFFFFF;
  constexpr std::int64_t kMaxYZ = 0xFFFF;
  require(grid.x <= kMaxX && grid.y <= kMaxYZ && grid.z <= kMaxYZ, "cuda: ", kernel,
          " would need a grid of ", grid.x, " x ", grid.y, " x ", grid.z,
          " blocks, more than a GPU can launch");
  return {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y),
          static_cast<unsigned>(grid.z)};
}

}  // namespace

void launch(const Program& program, const LaunchShape& shape, const void* params,
            const Execution& execution) {
  launch(Gpu::at(execution.device.index).kernel(program), shape, params, execution);
}

void launch(const LoadedKernel& kernel, const LaunchShape& shape, const void* params,
            const Execution& execution) {
  const Gpu& gpu = kernel.gpu;
  std::array<LaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (gpu.hardware().compute_capability >= kHopperCapability) {
    attributes[count++] = {.id = LaunchAttribute::Id::programmatic_serialization, .value = {1}};
  }
  if (shape.cluster > 1) {
    attributes[count++] = {.id = LaunchAttribute::Id::cluster_shape,
                           .value = {static_cast<unsigned>(shape.cluster), 1, 1}};
  }
  const LaunchConfig config = {
      .grid = extents_of(shape.grid, kernel.name),
      .block = {static_cast<unsigned>(kernel.threads), 1, 1},
      .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
      .stream = execution.stream,
      .attributes = attributes.data(),
      .attribute_count = count,
  };

  const ContextScope scope(gpu.context());
  const Status status = driver().launch.unchecked(&config, kernel.function, &params, nullptr);
  if (status != Status::success) [[unlikely]] {
    throw DeviceError(concat("cuda: launching ", kernel.name, " failed: ", describe(status)));
  }
  Recording::note_launch(config, kernel.function, params);
}

void encode_tensor_map(const SwizzledBoxes& boxes, Device device, void* tensor_map) {
  constexpr std::uint32_t kBoxBytes = 128;
  const std::array extents = {static_cast<std::uint64_t>(boxes.column_bytes),
                              static_cast<std::uint64_t>(boxes.rows)};
  const auto row_bytes = static_cast<std::uint64_t>(boxes.matrix.row_bytes);
  const std::array box = {kBoxBytes, static_cast<std::uint32_t>(boxes.box_rows)};
  const std::array<std::uint32_t, 2> steps = {1, 1};

  const ContextScope scope(Gpu::at(device.index).context());
  driver().encode_tensor_map(tensor_map, TensorElement::u8, extents.size(), boxes.matrix.data,
                             extents.data(), &row_bytes, box.data(), steps.data(),
                             TensorInterleave::none, TensorSwizzle::bytes_128,
                             TensorL2Promotion::bytes_256, TensorFill::zero);
}

}  // namespace narrowgauge::cuda
