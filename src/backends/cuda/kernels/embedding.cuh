#pragma once

#include "embedding_params.h"
#include "numbers.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

template <class Config>
struct EmbedTokens {
  using Params = EmbeddingParams;
  using Table = typename Config::Table;
  using Output = typename Config::Output;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kThreadColumns = Params::kBlockColumns / kThreads;

  static __device__ i64 column(int index) {
    return i64{blockIdx.y} * Params::kBlockColumns + index * kThreads + threadIdx.x;
  }

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const i64 row = blockIdx.x;
    const Table* const token = params.token_table.row<Table>(params.tokens[row]);
    const Table* const position = params.position_table.data != nullptr
                                      ? params.position_table.row<Table>(params.positions[row])
                                      : nullptr;

    // All loads come before the first store, which the compiler must assume to overlap them.
    float values[kThreadColumns];
#pragma unroll
    for (int index = 0; index < kThreadColumns; ++index) {
      const i64 source = min(column(index), params.columns - 1);
      values[index] = __fmul_rn(to_float(token[source]), params.scale);
      if (position != nullptr) {
        values[index] += to_float(position[source]);
      }
    }
#pragma unroll
    for (int index = 0; index < kThreadColumns; ++index) {
      if (column(index) < params.columns) {
        params.output.row<Output>(row)[column(index)] = from_float<Output>(values[index]);
      }
    }
  }
};

}  // namespace narrowgauge::device
