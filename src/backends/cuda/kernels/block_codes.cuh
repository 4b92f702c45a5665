#pragma once

#include "scale_layout.cuh"
#include "scaling.cuh"

// `BlockQuantize` and `BlockDequantize`, for blocks of any size along any axis.
namespace narrowgauge::device {

/// Each thread of the launch has eight neighbouring elements of a row.
template <class Config>
class Chunk {
 public:
  static constexpr int kSize = kBlockKernelChunk;

  __device__ explicit Chunk(const BlockParams& params)
      : params_(params), columns_(params.axis * params.inner) {
    const u64 chunks = ceil_div<i64>(columns_, kSize);
    row_ = thread_in_grid() / chunks;
    first_ = thread_in_grid() % chunks * kSize;
  }

  __device__ bool exists() const { return row_ < params_.outer; }
  __device__ i64 row() const { return row_; }

  template <class T>
  __device__ Floats<kSize> load(const u8* matrix, i64 row_bytes) const {
    return unpack(Packed<T, kSize>::load(matrix + row_ * row_bytes, first_, columns_));
  }

  template <class T>
  __device__ void store(const Floats<kSize>& values, u8* matrix, i64 row_bytes) const {
    const auto packed = Packed<T, kSize>::of([&](int i) { return values[i]; });
    packed.store(matrix + row_ * row_bytes, first_, columns_);
  }

  /// Replaces each run of values that share a scale by `change(run, index of the scale)`.
  template <class Change>
  __device__ Floats<kSize> map(Floats<kSize> values, Change change) const {
    const u64 position = static_cast<u64>(first_) / params_.inner;
    i64 inner = first_ - position * params_.inner;
    i64 block = position / params_.block_size;
    i64 in_block = position - block * params_.block_size;
    if constexpr (Config::kChunksShareScales) {
      return change(values, scale_index(block, inner));
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (first_ + i < columns_) {
          values[i] = change(Floats<1>{values[i]}, scale_index(block, inner))[0];
        }
        if (++inner == params_.inner) {
          inner = 0;
          if (++in_block == params_.block_size) {
            in_block = 0;
            ++block;
          }
        }
      }
      return values;
    }
  }

 private:
  __device__ i64 scale_index(i64 block, i64 inner) const {
    using Layout = ScaleLayout<Config::kScaleTileRows>;
    return Config::kSharesScales
               ? block
               : Layout::index(params_.scales, row_, block * params_.inner + inner);
  }

  const BlockParams& params_;
  i64 columns_;
  i64 row_;
  i64 first_;
};

struct BlockKernel {
  using Params = BlockParams;
  static constexpr int kThreads = kBlockKernelThreads;
  static constexpr int kBlocksPerSm = 4;
};

template <class Config>
struct Dequantize : BlockKernel {
  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const Chunk<Config> chunk(params);
    wait_for_previous_kernel();
    if (!chunk.exists()) {
      return;
    }
    const auto codes =
        chunk.template load<typename Config::Element>(params.codes, params.code_row_bytes);
    const float outer =
        Config::kOuterScale ? params.outer_scales[chunk.row() * params.outer_scale_stride] : 1.0F;
    const auto values = chunk.map(codes, [&](auto run, i64 index) {
      const float zero = Config::kZeroPoint ? params.zeros[index] : 0;
#pragma unroll
      for (float& code : run.items) {
        code -= zero;
      }
      return multiply_all(run, __fmul_rn(scale_at(params, index), outer));
    });
    chunk.template store<typename Config::Value>(values, params.values, params.value_row_bytes);
  }

  static __device__ float scale_at(const Params& params, i64 index) {
    using Scale = typename Config::ElementScale;
    using Piece = typename Packed<Scale, 4>::Piece;
    const auto* scales = static_cast<const Piece*>(params.scales.data);
    return scales == nullptr ? 1.0F : decode<Scale>(scales[index]);
  }
};

/// Quantizes under given scales that all rows share.
template <class Config>
struct QuantizeShared : BlockKernel {
  static __device__ void run(const Params& params) {
    constexpr bool kDivides = kSame<typename Config::Scaling, GivenDivisor>;
    allow_next_kernel();
    const Chunk<Config> chunk(params);
    wait_for_previous_kernel();
    if (chunk.exists()) {
      const auto values =
          chunk.template load<typename Config::Value>(params.values, params.value_row_bytes);
      const auto quotients = chunk.map(values, [&](auto run, i64 index) {
        const float given = given_number(params.scaling, index);
        return kDivides ? divide_all(run, given) : multiply_all(run, given);
      });
      chunk.template store<typename Config::Element>(quotients, params.codes,
                                                     params.code_row_bytes);
    }
    for_each_in_grid(params.scales.columns, [&](i64 index) {
      const float given = given_number(params.scaling, index);
      static_cast<float*>(params.scales.data)[index] = kDivides ? given : 1.0F / given;
    });
  }
};

/// Measures and quantizes blocks. A team of `lanes` threads takes two blocks whose scales are
/// neighbours, and their elements in neighbouring pairs, so that no two teams share a byte of
/// codes.
template <class Config>
class QuantizeBlocks : public BlockKernel {
  using Value = typename Config::Value;
  using Element = typename Config::Element;
  using Scale = BlockScale<Element, typename Config::ElementScale, Config::kOuterScale>;
  using Layout = ScaleLayout<Config::kScaleTileRows>;

 public:
  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const QuantizeBlocks team(params);
    wait_for_previous_kernel();

    float outer = 1.0F;
    if constexpr (Config::kOuterScale) {
      outer = outer_scale_of<Element, typename Config::Scaling>(given_number(params.scaling));
      if (thread_in_grid() == 0) {
        *params.outer_scales = outer;
      }
    }
    const Floats<2> largest = team.measure();
    const Scale first(largest[0], outer, params.scaling);
    const Scale second(largest[1], outer, params.scaling);
    team.quantize(first, second);
    Layout::clear_padding(params.scales);
  }

 private:
  __device__ explicit QuantizeBlocks(const Params& params)
      : params_(params), lane_(threadIdx.x % params.lanes) {
    // The blocks of a pair follow each other along the last axis, or else lie side by side.
    const bool follow = params.inner == 1;
    const i64 scales_in_line = follow ? params.scales.columns : params.inner;
    const u64 pairs_in_line = ceil_div<i64>(scales_in_line, 2);
    const u64 lines_in_row = params.scales.columns / scales_in_line;
    const u64 team = static_cast<u64>(thread_in_grid()) / params.lanes;
    const i64 in_line = team % pairs_in_line * 2;
    const i64 line = team / pairs_in_line % lines_in_row;
    row_ = team / pairs_in_line / lines_in_row;
    scale_column_ = line * scales_in_line + in_line;
    has_second_ = in_line + 1 < scales_in_line;

    const i64 block_elements = params.block_size * params.inner;
    begin_ = follow ? in_line * block_elements : line * block_elements + in_line;
    end_ = min((follow ? in_line + 2 : line + 1) * block_elements, params.axis * params.inner);
    if (row_ >= params.outer) {
      end_ = begin_;
    }
  }

  /// Two neighbouring elements. The second is 0 if it does not exist.
  struct Pair {
    i64 column;
    bool is_whole;
    float values[2];
    bool in_second_block[2];
  };

  template <class Visit>
  __device__ void for_each_pair(Visit visit) const {
    const bool follow = params_.inner == 1;
    const i64 step = follow ? 2 : params_.inner;
    const i64 boundary = begin_ + params_.block_size;
    const auto* row =
        reinterpret_cast<const Value*>(params_.values + row_ * params_.value_row_bytes);
#pragma unroll 2
    for (i64 column = begin_ + lane_ * step; column < end_; column += params_.lanes * step) {
      const bool is_whole = follow ? column + 1 < end_ : has_second_;
      visit(Pair{
          .column = column,
          .is_whole = is_whole,
          .values = {to_float(row[column]), is_whole ? to_float(row[column + 1]) : 0.0F},
          .in_second_block = {follow && column >= boundary, !follow || column + 1 >= boundary},
      });
    }
  }

  __device__ Floats<2> measure() const {
    Floats<2> largest = {};
    for_each_pair([&](const Pair& pair) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float magnitude = fabsf(pair.values[i]);
        largest[0] = at_least(largest[0], pair.in_second_block[i] ? 0.0F : magnitude);
        largest[1] = at_least(largest[1], pair.in_second_block[i] ? magnitude : 0.0F);
      }
    });
    for (int distance = params_.lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& mine : largest.items) {
        mine = at_least(mine, __shfl_xor_sync(kWholeWarp, mine, distance));
      }
    }
    return largest;
  }

  __device__ void quantize(Scale first, Scale second) const {
    u8* row = params_.codes + row_ * params_.code_row_bytes;
    for_each_pair([&](const Pair& pair) {
      const auto quotient = [&](int i) {
        const Scale scale = pair.in_second_block[i] ? Scale(second) : Scale(first);
        return scale.quotients(Floats<1>{pair.values[i]})[0];
      };
      const u32 codes = encode_pair<Element>(quotient(0), pair.is_whole ? quotient(1) : 0.0F);
      row[kBitsOf<Element> == 4 ? pair.column / 2 : pair.column] = codes;
      if (kBitsOf<Element> == 8 && pair.is_whole) {
        row[pair.column + 1] = codes >> 8;
      }
    });

    if (lane_ == 0 && row_ < params_.outer) {
      auto* scales = static_cast<typename Config::ElementScale*>(params_.scales.data);
      scales[Layout::index(params_.scales, row_, scale_column_)] = first.stored();
      if (has_second_) {
        scales[Layout::index(params_.scales, row_, scale_column_ + 1)] = second.stored();
      }
    }
  }

  const Params& params_;
  int lane_;
  i64 row_;
  i64 scale_column_;
  bool has_second_;
  /// The columns of the row within which the two blocks lie.
  i64 begin_;
  i64 end_;
};

}  // namespace narrowgauge::device
