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
                       cache_move_kernels(), route_kernels(), narrow_routes_kernels(),
                       combine_kernels(), measure_columns_kernels(), add_products_kernels(),
                       gather_symmetric_kernels(), factor_rows_kernels(), score_rounding_kernels(),
                       round_inputs_kernels()},
  };
  return kBackend;
}

}  // namespace narrowgauge::cuda
