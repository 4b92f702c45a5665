#pragma once

#include "row_prologue.cuh"

namespace narrowgauge::device {

/// The prologue as a kernel of its own: one block for each row.
template <class Config>
struct Prologue {
  using Params = PrologueParams;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1024 / kThreads;

  static __device__ void run(const Params& params) {
    using Input = typename Config::Input;
    using Row = RowPrologue<Config, Config::kWarps>;

    allow_next_kernel();
    Row::prefetch_parameters(params.input);
    wait_for_previous_kernel();

    const int row = blockIdx.x;
    u8* copy = Config::kInShared ? dynamic_shared_memory()
                                 : params.workspace + row * params.working_row_bytes;
    const Row prologue(params.input, reinterpret_cast<Input*>(copy),
                       params.working_row_bytes / sizeof(Input));
    prologue.load(row);

    u8* output = params.output + row * params.output_row_bytes;
    const float scale =
        prologue.store(reinterpret_cast<typename Config::Operand*>(output), params.input.columns);
    if (Row::kQuantizes && threadIdx.x == 0) {
      params.scales[row] = scale;
    }
  }
};

}  // namespace narrowgauge::device
