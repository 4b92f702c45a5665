#pragma once

#include "async_copy.cuh"
#include "matmul_params.h"
#include "memory.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

/// Elements `[first, first + kCount)` of an array of any alignment; zero from `size` on.
template <int kCount, class T>
__device__ inline Vector<T, kCount> load_clipped(const T* array, int first, int size) {
  using Chunk = Vector<T, kCount>;
  if (first + kCount <= size && is_aligned<Chunk>(array)) {
    return *reinterpret_cast<const Chunk*>(array + first);
  }
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    chunk[i] = first + i < size ? array[first + i] : T{};
  }
  return chunk;
}

template <int kCount, class T>
__device__ inline void store_clipped(T* array, int first, int size, Vector<T, kCount> chunk) {
  using Chunk = Vector<T, kCount>;
  if (first + kCount <= size && is_aligned<Chunk>(array)) {
    *reinterpret_cast<Chunk*>(array + first) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i < size) {
      array[first + i] = chunk[i];
    }
  }
}

/// The `Prologue` operation on one row, by a team of `kTeamWarps` neighbouring warps. All the teams
/// of a block go through it together. A thread keeps to its own chunks of the working copy, so only
/// the reductions need a barrier.
template <class Config, int kTeamWarps>
class RowPrologue {
  using Input = typename Config::Input;
  using Operand = typename Config::Operand;
  using Norm = typename Config::Norm;

  static constexpr int kTeamThreads = kTeamWarps * kWarpSize;
  static constexpr int kChunk = 16 / sizeof(Input);
  using Chunk = Vector<Input, kChunk>;

 public:
  static constexpr bool kQuantizes = !kSame<Input, Operand>;

  /// `copy` is aligned room for `padded_columns`, a whole number of chunks.
  __device__ RowPrologue(const InputParams& input, Input* copy, int padded_columns)
      : input_(input), copy_(copy), padded_columns_(padded_columns) {}

  /// A norm's parameters are constants, so they can be on their way before the row exists.
  static __device__ void prefetch_parameters(const InputParams& input) {
    if constexpr (!kSame<Norm, NoNorm>) {
      constexpr int kLineFloats = 32;
      for (int i = threadIdx.x * kLineFloats; i < input.columns; i += blockDim.x * kLineFloats) {
        prefetch_to_l2(input.norm_weight + i);
      }
    }
  }

  /// Leaves the gathered and normalised row in the working copy, padded with zeros.
  __device__ void load(int row) const {
    const i64 source_row = input_.gather == nullptr ? row : input_.gather[row];
    const auto* source =
        reinterpret_cast<const Input*>(input_.values + source_row * input_.row_bytes);
    const bool can_copy_async = is_aligned<Chunk>(source) && __isShared(copy_);
    for_each_chunk([&](int first, Chunk& chunk) {
      if (can_copy_async && first + kChunk <= input_.columns) {
        copy_async(shared_address(&chunk), source + first);
      } else {
        chunk = load_clipped<kChunk>(source, first, input_.columns);
      }
    });
    close_copy_group();
    wait_for_copy_groups<0>();
    if constexpr (!kSame<Norm, NoNorm>) {
      normalize();
    }
  }

  /// Writes the first `columns` operands of the loaded row, and returns their scale.
  __device__ float store(Operand* output, int columns) const {
    if constexpr (kQuantizes) {
      return quantize(output, columns);
    } else {
      for_each_chunk(
          [&](int first, Chunk& chunk) { store_clipped(output, first, columns, chunk); });
      return 1.0F;
    }
  }

 private:
  template <class Visit>
  __device__ void for_each_chunk(Visit visit) const {
    const int start = threadIdx.x % kTeamThreads * kChunk;
#pragma unroll 1
    for (int first = start; first < padded_columns_; first += kTeamThreads * kChunk) {
      visit(first, *reinterpret_cast<Chunk*>(copy_ + first));
    }
  }

  /// Combines `term(value, column)` over the padded row. Each instantiation has a mailbox of its
  /// own, which spares a second barrier.
  template <class Combine, class Term>
  __device__ float reduce(Combine combine, Term term) const {
    __shared__ float mailbox[32];
    float total = 0.0F;
    for_each_chunk([&](int first, Chunk chunk) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        total = combine(total, term(to_float(chunk[i]), first + i));
      }
    });
    const int warp = threadIdx.x / kWarpSize;
    mailbox[warp] = reduce_lanes(total, combine);
    __syncthreads();
    const int teammate = warp / kTeamWarps * kTeamWarps + lane_index() % kTeamWarps;
    return reduce_lanes<kTeamWarps>(mailbox[teammate], combine);
  }

  __device__ void normalize() const {
    constexpr bool kCentres = kSame<Norm, LayerNorm>;
    const int columns = input_.columns;
    float mean = 0.0F;
    if constexpr (kCentres) {
      mean = reduce(Sum(), [](float x, int) { return x; }) / columns;
    }
    const float squares = reduce(Sum(), [&](float x, int column) {
      return kCentres && column >= columns ? 0.0F : (x - mean) * (x - mean);
    });
    const float factor = rsqrtf(squares / columns + input_.epsilon);

    const int bias_columns = input_.norm_bias == nullptr ? 0 : columns;
    for_each_chunk([&](int first, Chunk& stored) {
      const auto weights = load_clipped<kChunk>(input_.norm_weight, first, columns);
      Vector<f32, kChunk> biases = {};
      if (first < bias_columns) {
        biases = load_clipped<kChunk>(input_.norm_bias, first, columns);
      }
      Chunk chunk = stored;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        chunk[i] = from_float<Input>((to_float(chunk[i]) - mean) * factor * weights[i] + biases[i]);
      }
      stored = chunk;
    });
  }

  __device__ float quantize(Operand* output, int columns) const {
    const MaxOrNan larger;
    const float floor = to_float(from_float<Input>(1e-6F));
    const float largest = larger(reduce(larger, [](float x, int) { return fabsf(x); }), floor);

    constexpr float kLargestCode = kSame<Operand, i8> ? 127.0F : 448.0F;
    float scale = largest / kLargestCode;
    float multiplier = kLargestCode / largest;
    if constexpr (kSame<Operand, e4m3>) {
      constexpr float kLargestMultiplier = 448.0F * 512.0F;
      scale = larger(scale, 1.0F / kLargestMultiplier);
      multiplier = multiplier > kLargestMultiplier ? kLargestMultiplier : multiplier;
    }

    for_each_chunk([&](int first, Chunk chunk) {
      Vector<Operand, kChunk> codes;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        codes[i] = from_float<Operand>(to_float(chunk[i]) * multiplier);
      }
      store_clipped(output, first, columns, codes);
    });
    return scale;
  }

  const InputParams& input_;
  Input* copy_;
  int padded_columns_;
};

}  // namespace narrowgauge::device
