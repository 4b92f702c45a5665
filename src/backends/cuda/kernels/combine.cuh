#pragma once

#include "packed.cuh"
#include "routing_params.h"
#include "softmax.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

/// A thread sums one chunk of a token's rows. It requests `kBatch` of them before it uses the
/// first.
template <class Config>
class CombineRows {
  using Input = typename Config::Input;
  using Output = typename Config::Output;
  using Size = Select<Config::kRegular, RegularSize, int>;

  static constexpr int kBatch = Config::kBatch;
  static constexpr int kChunk = CombineParams::kChunkBytes / sizeof(Input);
  using InputChunk = Packed<Input, kChunk>;
  using OutputChunk = Packed<Output, kChunk>;

 public:
  using Params = CombineParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    CombineRows(params).combine();
  }

 private:
  __device__ explicit CombineRows(const Params& params)
      : params_(params),
        token_(blockIdx.x),
        first_((blockIdx.y * kThreads + threadIdx.x) * kChunk) {}

  __device__ void combine() {
    const auto shared = load<InputChunk>(params_.shared, token_);
    const auto residual = load<OutputChunk>(params_.residual, token_);
    const bool is_gated = params_.shared.data != nullptr && params_.shared_logits.data != nullptr;
    const float shared_logit = load_if(is_gated, params_.shared_logits.row<float>(token_));

#pragma unroll 1
    for (int slot = 0; slot < params_.slots; slot += kBatch) {
      add_batch(slot);
    }
    add(shared, is_gated ? sigmoid(shared_logit) : 1.0F);
    add(residual, 1.0F);

    const auto sums = OutputChunk::of([&](int i) { return sums_[i]; });
    sums.store(params_.output.row<Output>(token_), first_, Size{params_.columns});
  }

  __device__ void add_batch(int first_slot) {
    int rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const i64 slot = i64{token_} * params_.slots + first_slot + i;
      const bool exists = first_slot + i < params_.slots;
      rows[i] = exists ? params_.slot_rows[slot] : -1;
      weights[i] = exists ? params_.weights[slot] : 0.0F;
    }
    InputChunk chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      chunks[i] = load<InputChunk>(params_.rows, rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      add(chunks[i], rows[i] < 0 ? 0.0F : weights[i]);
    }
  }

  /// Zeros, if there is no such matrix or row.
  template <class Chunk>
  __device__ Chunk load(const StridedRows& matrix, int row) const {
    const int columns = matrix.data != nullptr && row >= 0 ? params_.columns : 0;
    return Chunk::load(matrix.row<u8>(row), first_, Size{columns});
  }

  template <class Chunk>
  __device__ void add(const Chunk& chunk, float weight) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      sums_[i] = fmaf(weight, chunk[i], sums_[i]);
    }
  }

  const Params& params_;
  const int token_;
  const int first_;
  Floats<kChunk> sums_ = {};
};

}  // namespace narrowgauge::device
