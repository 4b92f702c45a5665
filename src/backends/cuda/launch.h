#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "ops/kernel.h"

// A device kernel is a class template in `kernels/`, in namespace `narrowgauge::device`:
//
//   template <class Config>
//   struct Example {
//     using Params = ExampleParams;            // a plain struct, in a header that the host shares
//     static constexpr int kThreads = 256;
//     static constexpr int kBlocksPerSm = 1;   // caps the registers
//     static __device__ void run(const Params& params);
//   };
//
// On Hopper every launch may begin before the previous one has ended. So a kernel must call
// `wait_for_previous_kernel()` before it touches any memory other than constant weights. What
// else it reads before then is only a guess, to be checked afterwards.
namespace narrowgauge::cuda {

constexpr std::int64_t kWarpLanes = 32;

struct LoadedKernel;

struct Grid {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

struct LaunchShape {
  Grid grid;
  /// Dynamic shared memory.
  std::int64_t shared_bytes = 0;
  /// Blocks per cluster, along x.
  int cluster = 1;
};

/// Launches `kThreads` threads a block, after compiling the program if it is not yet loaded.
/// `params` points to the kernel's `Params`.
void launch(const Program& program, const LaunchShape& shape, const void* params,
            const Execution& execution);

/// Without the search for the program's kernel.
void launch(const LoadedKernel& kernel, const LaunchShape& shape, const void* params,
            const Execution& execution);

/// A matrix seen as bytes, to be fetched in boxes 128 bytes wide that land in shared memory with
/// the 128-byte swizzle. Whatever lies outside the matrix reads as zero.
struct SwizzledBoxes {
  /// Must be aligned.
  Matrix matrix;
  std::int64_t rows = 0;
  std::int64_t column_bytes = 0;
  int box_rows = 0;
};

/// Writes the 128-byte descriptor that the tensor memory accelerator needs, aligned to 64 bytes.
void encode_tensor_map(const SwizzledBoxes& boxes, Device device, void* tensor_map);

}  // namespace narrowgauge::cuda
