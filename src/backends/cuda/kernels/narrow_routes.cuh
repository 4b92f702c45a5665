#pragma once

#include "routing_params.h"
#include "search.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

template <class Config>
struct NarrowRoutes {
  using Params = NarrowRoutesParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const int expert = blockIdx.x * kThreads + threadIdx.x;
    if (expert < params.experts) {
      const int first = params.offsets[expert];
      const int end = params.offsets[expert + 1];
      params.starts[expert] = first_at_least(params.row_tokens, first, end, params.first_token);
      params.ends[expert] = first_at_least(params.row_tokens, first, end, params.end_token);
    }
  }
};

}  // namespace narrowgauge::device
