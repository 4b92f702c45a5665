#pragma once

#include "backends/cpu/simd/paged_cache.h"
#include "backends/cpu/simd/tile.h"

// How attention reads the cache. Codes are widened but never scaled: a head's scale goes into its
// queries or its result, and a token's into its scores or its weights.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Attention takes keys in blocks of up to this many.
inline constexpr std::int64_t kMaxBlockKeys = 64;

/// Where the block of keys that begins at `first` must end, so as not to cross a page.
[[nodiscard]] inline std::int64_t block_end(const Attend::Problem& problem, std::int64_t first) {
  return round_up(first + 1, std::min(kMaxBlockKeys, problem.cache.page_tokens));
}

/// In whole strips.
[[nodiscard]] constexpr std::int64_t padded(std::int64_t size) {
  return round_up(size, kStripLanes);
}

/// Calls `body` with a cache's element type as a compile-time constant.
template <class Body>
HWY_INLINE void with_element(DType type, const Body& body) {
  switch (type) {
    case DType::i8:
      return body(std::integral_constant<DType, DType::i8>());
    case DType::e4m3:
      return body(std::integral_constant<DType, DType::e4m3>());
    case DType::f16:
      return body(std::integral_constant<DType, DType::f16>());
    case DType::bf16:
      return body(std::integral_constant<DType, DType::bf16>());
    default:
      return body(std::integral_constant<DType, DType::f32>());
  }
}

/// The strip of a row that begins at `channel`. e4m3 comes in `kE4m3Unit`s.
template <DType kType>
HWY_INLINE Strip<float> load_channels(const std::byte* row, std::int64_t channel) {
  const std::byte* source = row + channel * element_bytes(kType);
  if constexpr (kType == DType::i8) {
    const auto* codes = reinterpret_cast<const std::int8_t*>(source);
    const Ints low = hn::PromoteTo(kI32, hn::LoadU(kNarrow<std::int8_t>, codes));
    const Ints high = hn::PromoteTo(kI32, hn::LoadU(kNarrow<std::int8_t>, codes + kLanes));
    return {hn::ConvertTo(kF32, low), hn::ConvertTo(kF32, high)};
  } else {
    return load_strip_as(kType, source);
  }
}

/// Consecutive keys or values.
struct CacheRows {
  const std::byte* data = nullptr;
  DType type = DType::f32;
  std::int64_t row_bytes = 0;
  /// The channels of a row that count.
  std::int64_t size = 0;

  [[nodiscard]] const std::byte* row(std::int64_t index) const { return data + index * row_bytes; }
  [[nodiscard]] bool has_whole_strips() const { return size == padded(size); }

  /// These two are for rows of fp32.
  [[nodiscard]] const float* floats() const { return reinterpret_cast<const float*>(data); }
  [[nodiscard]] std::int64_t float_stride() const { return row_bytes / element_bytes(DType::f32); }
};

using BlockBuffer = std::array<float, kMaxBlockKeys * Heads::kMaxLatentSize>;

template <DType kType>
void widen_rows(const CacheRows rows, std::int64_t count, float* destination) {
  const std::int64_t whole = rows.size - rows.size % kStripLanes;
  for (std::int64_t row = 0; row < count; ++row, destination += padded(rows.size)) {
    for (std::int64_t channel = 0; channel < whole; channel += kStripLanes) {
      store_strip(load_channels<kType>(rows.row(row), channel), destination + channel);
    }
    if (whole < rows.size) {
      std::array<std::byte, sizeof(Strip<float>)> last = {};
      std::memcpy(last.data(), rows.row(row) + whole * element_bytes(kType),
                  (rows.size - whole) * element_bytes(kType));
      store_strip(load_channels<kType>(last.data(), 0), destination + whole);
    }
  }
}

/// The first `count` rows as whole strips of fp32: in the cache if they are so already.
[[nodiscard]] inline CacheRows as_floats(const CacheRows& rows, std::int64_t count,
                                         BlockBuffer& buffer) {
  if (rows.type == DType::f32 && rows.has_whole_strips()) {
    return rows;
  }
  with_element(rows.type, [&](auto type) { widen_rows<type()>(rows, count, buffer.data()); });
  return {.data = reinterpret_cast<const std::byte*>(buffer.data()),
          .row_bytes = padded(rows.size) * element_bytes(DType::f32),
          .size = padded(rows.size)};
}

/// The keys or the values of one key/value head, by their `PagedHead::slot`.
class HeadPool {
 public:
  [[nodiscard]] static HeadPool keys(const Attend::Problem& problem, const CachePages& cache,
                                     std::int64_t head) {
    const DType type = problem.cache.element(problem.dtype);
    const std::int64_t size = problem.heads.size;
    return {problem.cache,
            {cache.keys, type, size * element_bytes(type), size},
            cache.key_scales,
            head};
  }

  [[nodiscard]] static HeadPool values(const Attend::Problem& problem, const CachePages& cache,
                                       std::int64_t head) {
    const DType type = problem.cache.element(problem.dtype);
    const std::int64_t row_bytes = problem.cache.value_stride(problem.heads) * element_bytes(type);
    const CacheRows all = {cache.values, type, row_bytes, problem.heads.value_size()};
    return {problem.cache, all, cache.value_scales, head};
  }

  [[nodiscard]] CacheRows rows_from(std::int64_t slot) const {
    CacheRows rows = all_;
    rows.data = all_.row(slot);
    return rows;
  }

  /// Null unless tokens have their own.
  [[nodiscard]] const float* scales_from(std::int64_t slot) const {
    return token_scales_ != nullptr ? token_scales_ + slot : nullptr;
  }

  /// What every loaded element stands to be multiplied by, besides its token's scale.
  [[nodiscard]] float factor() const { return factor_; }

 private:
  HeadPool(const CacheFormat& format, const CacheRows& all, const float* scales, std::int64_t head)
      : all_(all),
        token_scales_(format.token_scales ? scales : nullptr),
        factor_((format.codes == DType::e4m3 ? kE4m3Unit : 1) *
                (format.codes && !format.token_scales ? scales[head] : 1)) {}

  CacheRows all_;
  const float* token_scales_;
  float factor_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
