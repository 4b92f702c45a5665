#include "backends/cuda/gpu_runtime.h"
#include "backends/cuda/kernel_lists.h"

namespace narrowgauge::cuda {

const Backend& backend() {
  static const Backend kBackend = {
      .runtime = gpu_runtime,
      .layout = weight_layout(),
      .kernel_lists = {prologue_kernels(), matmul_kernels(), cache_append_kernels(),
                       attention_kernels(), embedding_kernels(), sampling_kernels(),
                       block_quantize_kernels(), block_dequantize_kernels(), group_norm_kernels(),
                       cache_move_kernels()},
  };
  return kBackend;
}

}  // namespace narrowgauge::cuda
