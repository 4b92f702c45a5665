#pragma once

#include "epilogue.cuh"
#include "row_norm.cuh"
#include "scaling.cuh"

namespace narrowgauge::device {

/// The `Prologue` operation on one row, by the team that holds it in a `Row`. All the teams of a
/// block go through it together. If they hold all the rows there are, they measure the tensor too.
template <class Config, class Row, bool kHoldsAllRows = false>
class RowPrologue {
  using Input = typename Config::Input;
  using Norm = typename Config::Norm;
  using NormParameter = typename Config::NormParameter;
  using Element = typename Config::Element;
  using Scale = typename Config::ElementScale;
  using Scaling = typename Config::Scaling;
  using Chunk = typename Row::Chunk;
  using Size = typename Row::Size;

  static constexpr int kChunk = Row::kChunk;
  static constexpr bool kNormalizes = !kSame<Norm, NoNorm>;
  static constexpr bool kGates = kPresent<typename Config::Gate>;
  static constexpr bool kMeasuresTensor = kHoldsAllRows && kSame<Scaling, Measured>;
  static constexpr bool kMeasures =
      kSame<Scaling, Computed> || kSame<Scaling, Bounded> || kMeasuresTensor;

  using ChunkAffine = Affine<NormParameter, kChunk>;
  using Order = Packed<i32, kChunk>;

 public:
  static constexpr bool kQuantizes = kPresent<Element>;

  __device__ RowPrologue(const InputParams& input, Row row) : input_(input), row_(row) {}

  /// A prefetch reads nothing, so these can be on their way before the previous kernel has ended.
  static __device__ void prefetch_parameters(const InputParams& input) {
    if constexpr (kNormalizes) {
      prefetch<NormParameter>(input.norm_weight, input.source_columns);
      prefetch<NormParameter>(input.norm_bias, input.source_columns);
    }
    if constexpr (Config::kReorders && !Config::kByExpert) {
      prefetch<i32>(input.order, input.columns);
    }
    if constexpr (Config::kMultiplies && !Config::kByExpert) {
      prefetch<f32>(input.multipliers, input.columns);
    }
  }

  /// Takes a row through every step but the last, and keeps it, padded with zeros.
  __device__ void load(int row, u8* residual_sum = nullptr) {
    if constexpr (Config::kByExpert) {
      expert_ = input_.row_experts[row];
    }
    if constexpr (!kSame<Scaling, Computed> && !kMeasuresTensor) {
      given_ = given_number(input_.scaling, expert_);
    }
    const i64 source_row = input_.gather == nullptr ? row : input_.gather[row];
    source_ = input_.values + source_row * input_.row_bytes;

    if constexpr (Config::kReorders) {
      load_reordered();
    } else if constexpr (kNormalizes) {
      const ChunkAffine first_affine = load_affine(row_.start);
      load_in_order(row, residual_sum);
      normalize(first_affine);
    } else {
      load_in_order(row, residual_sum);
    }
    if constexpr (Config::kAddsAfterNorm) {
      add(input_.residual + row * input_.residual_row_bytes);
    }
    if constexpr (Config::kMultiplies) {
      multiply();
    }
    if constexpr (Config::kClamps) {
      clamp();
    }
  }

  __device__ const Row& row() const { return row_; }

  /// Writes the first `columns` outputs of the loaded row, and returns its outermost scale. One
  /// thread for each block of columns calls `keep_scale(block, scale)`.
  template <class KeepScale>
  __device__ TokenTerms store(u8* output, int columns, KeepScale keep_scale) const {
    if constexpr (!kQuantizes) {
      row_.for_each([&](int first, Chunk chunk) { chunk.store(output, first, Size{columns}); });
      return {};
    } else if constexpr (Config::kScaleColumns == 0) {
      return quantize_row(output, columns);
    } else {
      return quantize_blocks(output, columns, keep_scale);
    }
  }

  __device__ TokenTerms store(u8* output, int columns) const {
    return store(output, columns, [](u32 /*block*/, Scale /*scale*/) {});
  }

 private:
  __device__ Size size() const { return Size{input_.columns}; }

  /// The loaded row's part of the column orders or multipliers.
  template <class T>
  __device__ const T* own(const T* stacked) const {
    return stacked + i64{expert_} * input_.stacked_columns;
  }

  template <class T>
  static __device__ void prefetch(const void* array, int count) {
    constexpr int kLine = 128 / sizeof(T);
    const int end = array == nullptr ? 0 : count;
#pragma unroll 1
    for (int i = threadIdx.x * kLine; i < end; i += blockDim.x * kLine) {
      prefetch_to_l2(static_cast<const T*>(array) + i);
    }
  }

  /// Elements `index_at(i)` of an array, and 0 for negative indices.
  template <class T, class IndexAt>
  static __device__ Packed<T, kChunk> pick(const void* array, i64 element_bytes, IndexAt index_at) {
    using Piece = typename Packed<T, kChunk>::Piece;
    return Packed<T, kChunk>::of_pieces([&](int i) {
      const int index = index_at(i);
      const u8* element = static_cast<const u8*>(array) + index * element_bytes;
      return index < 0 ? 0 : *reinterpret_cast<const Piece*>(element);
    });
  }

  __device__ Chunk fetch(int first) const {
    const int columns = input_.source_columns;
    if constexpr (Config::kStrided) {
      return pick<Input>(source_, input_.column_bytes,
                         [&](int i) { return first + i < columns ? first + i : -1; });
    } else {
      return Chunk::load(source_, first, Size{columns});
    }
  }

  __device__ void load_in_order(int row, u8* residual_sum) {
    if constexpr (kGates || Config::kResidual || Config::kStrided) {
      const u8* residual = input_.residual + row * input_.residual_row_bytes;
      row_.fill([&](int first) { return fetch_terms(first, residual); },
                [&](int first, const Terms& terms) { return combine(first, terms, residual_sum); });
    } else {
      row_.copy_from(source_, input_.columns);
    }
  }

  struct Terms {
    Chunk values;
    Chunk ups;
    Chunk residuals;
  };

  __device__ Terms fetch_terms(int first, const u8* residual) const {
    Terms terms = {.values = fetch(first)};
    if constexpr (kGates) {
      terms.ups = Chunk::load(source_ + input_.columns * sizeof(Input), first, size());
    }
    if constexpr (Config::kResidual) {
      terms.residuals = Chunk::load(residual, first, size());
    }
    return terms;
  }

  __device__ float gated(float gate, float up) const {
    if constexpr (Config::kClampsGate) {
      return ClampedGate{input_.gate_limit, input_.gate_alpha}.of(gate, up);
    } else {
      return __fmul_rn(Config::Gate::of(gate), up);
    }
  }

  __device__ Chunk combine(int first, const Terms& terms, u8* residual_sum) const {
    Chunk chunk = terms.values;
    if constexpr (kGates) {
      chunk = Chunk::of([&](int i) { return gated(chunk[i], terms.ups[i]); });
    }
    if constexpr (Config::kResidual) {
      chunk = Chunk::of([&](int i) { return chunk[i] + terms.residuals[i]; });
      if (residual_sum != nullptr) {
        chunk.store(residual_sum, first, size());
      }
    }
    return chunk;
  }

  __device__ ChunkAffine load_affine(int first) const {
    if (first >= input_.columns) {
      return {};
    }
    return ChunkAffine::load(
        input_, [&](const void* array) { return ChunkAffine::Chunk::load(array, first, size()); });
  }

  /// The parameters of a thread's first chunk have travelled with the row.
  __device__ void normalize(const ChunkAffine& first_affine) {
    const RowStatistics<Norm> statistics(row_, input_.columns, input_.epsilon);
    ChunkAffine affine = first_affine;
    row_.transform([&](int first, Chunk chunk) {
      chunk = affine.apply(chunk, statistics);
      affine = load_affine(first + Row::kStride);
      return chunk.clipped(first, size());
    });
  }

  /// Statistics are over the columns as they arrive. Each thread then picks its own from the
  /// source.
  __device__ void load_reordered() {
    if constexpr (kNormalizes) {
      const auto fetch_source = [&](int first) { return fetch(first); };
      using Source = StreamedRow<RowTeam<Input, Row::kTeamWarps>, decltype(fetch_source)>;
      const int columns = input_.source_columns;
      const RowStatistics<Norm> statistics(Source{{}, fetch_source, columns}, columns,
                                           input_.epsilon);
      pick_columns([&](Chunk chunk, auto column_at) {
        const auto affine = ChunkAffine::load(input_, [&](const void* array) {
          return pick<NormParameter>(array, sizeof(NormParameter), column_at);
        });
        chunk = affine.apply(chunk, statistics);
        return Chunk::of_pieces([&](int i) { return column_at(i) < 0 ? 0 : chunk.piece(i); });
      });
    } else {
      pick_columns([](Chunk chunk, auto /*column_at*/) { return chunk; });
    }
  }

  template <class Finish>
  __device__ void pick_columns(Finish finish) {
    const i64 column_bytes = Config::kStrided ? input_.column_bytes : sizeof(Input);
    row_.fill([&](int first) { return Order::load(own(input_.order), first, size()); },
              [&](int first, const Order& order) {
                const auto column_at = [&](int i) {
                  return first + i < input_.columns ? static_cast<int>(order.piece(i)) : -1;
                };
                return finish(pick<Input>(source_, column_bytes, column_at), column_at);
              });
  }

  __device__ void add(const u8* residual) {
    row_.transform([&](int first, Chunk chunk) {
      const Chunk addends = Chunk::load(residual, first, size());
      return Chunk::of([&](int i) { return chunk[i] + addends[i]; });
    });
  }

  __device__ void multiply() {
    row_.transform([&](int first, Chunk chunk) {
      const auto multipliers = Packed<f32, kChunk>::load(own(input_.multipliers), first, size());
      return Chunk::of([&](int i) { return __fmul_rn(chunk[i], multipliers[i]); });
    });
  }

  __device__ void clamp() {
    row_.transform([&](int first, Chunk chunk) {
      const auto clamped = [&](int i) {
        return at_most(at_least(chunk[i], input_.clamp_low), input_.clamp_high);
      };
      return Chunk::of(clamped).clipped(first, size());
    });
  }

  /// The largest magnitude under the outermost scale, unless a number is given in its place.
  __device__ float largest_or_given() const {
    if constexpr (kMeasuresTensor) {
      return largest_magnitude<Config::kWarps>(row_);
    } else if constexpr (kMeasures) {
      return largest_magnitude<Row::kTeamWarps>(row_);
    } else {
      return given_;
    }
  }

  template <class Combine>
  __device__ float extreme(Combine combine, float neutral) const {
    return reduce_rows<Row::kTeamWarps>(row_, neutral, combine, [&](float x, int column) {
      return column < input_.columns ? x : neutral;
    });
  }

  __device__ auto row_scale() const {
    using Result = RowScale<Element, Scaling, Config::kZeroPoint>;
    if constexpr (kSame<Scaling, GivenDivisor> || kSame<Scaling, GivenMultiplier>) {
      return Result::of_given(given_, input_.scaling.zero_point);
    } else if constexpr (Config::kZeroPoint) {
      const float infinity = __uint_as_float(0x7F800000);
      return Result::of_range(extreme(MinOrNan(), infinity), extreme(MaxOrNan(), -infinity));
    } else if constexpr (kSame<Scaling, Bounded>) {
      return Result::of_largest(at_most(largest_or_given(), given_));
    } else {
      constexpr bool kCouldStoreZero = kSame<Element, i8> && kSame<Scale, f16>;
      const float floor = fmaxf(to_float(from_float<Input>(kMagnitudeFloor)),
                                kCouldStoreZero ? kLargestCode<i8> * kSmallestHalf : 0.0F);
      return Result::of_largest(at_least(largest_or_given(), floor));
    }
  }

  __device__ TokenTerms quantize_row(u8* output, int columns) const {
    const auto scale = row_scale();
    row_.for_each([&](int first, Chunk chunk) {
      auto codes = scale.encode(unpack(chunk));
      if constexpr (Config::kZeroPoint) {
        codes = codes.clipped(first, size());
      }
      if constexpr (Config::kExpands) {
        const auto expanded = Packed<bf16, kChunk>::of([&](int i) { return codes[i]; });
        expanded.store(output, first, Size{columns});
      } else {
        codes.store(output, first, Size{columns});
      }
    });
    TokenTerms terms = {.scale = scale.scale, .zero = scale.zero};
    if constexpr (kPresent<typename Config::RowSum>) {
      terms.sum = sum_over(row_, [](float x, int) { return x; });
    }
    return terms;
  }

  template <class KeepScale>
  __device__ TokenTerms quantize_blocks(u8* output, int columns, KeepScale keep_scale) const {
    constexpr int kBlockColumns = Config::kScaleColumns;
    float outer = 1.0F;
    if constexpr (Config::kOuterScale) {
      outer = outer_scale_of<Element, Scaling>(largest_or_given());
    }
    row_.for_each([&](int first, Chunk chunk) {
      const Floats<kChunk> values = unpack(chunk);
      float largest = 0.0F;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        largest = at_least(largest, fabsf(values[i]));
      }
      largest = reduce_lanes<kBlockColumns / kChunk>(largest, MaxOrNan());

      const BlockScale<Element, Scale, Config::kOuterScale> scale(largest, outer, input_.scaling);
      const Floats<kChunk> quotients = scale.quotients(values);
      const auto codes = Packed<Element, kChunk>::of([&](int i) { return quotients[i]; });
      if constexpr (Config::kExpands) {
        const auto expanded = [&](int i) { return codes[i] * scale.value(); };
        Packed<bf16, kChunk>::of(expanded).store(output, first, Size{columns});
      } else {
        codes.store(output, first, Size{columns});
        if (first % kBlockColumns == 0 && first < columns) {
          keep_scale(static_cast<u32>(first) / kBlockColumns, scale.stored());
        }
      }
    });
    return {.scale = outer};
  }

  const InputParams& input_;
  Row row_;
  const u8* source_ = nullptr;
  int expert_ = 0;
  float given_ = 1.0F;
};

}  // namespace narrowgauge::device
