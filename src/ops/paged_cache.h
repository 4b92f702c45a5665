#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "narrowgauge/dtype.h"
#include "narrowgauge/heads.h"

// What `CacheAppend` writes and `Attend` reads.
namespace narrowgauge {

/// How one layer's cache holds its tokens.
struct CacheFormat {
  /// A power of two, 16 or more.
  std::int64_t page_tokens = 64;
  /// `i8` or `e4m3`, which stand for the code times a scale. Absent, it is the activations' type.
  std::optional<DType> codes = {};
  /// Whether each token has scales of its own, rather than all sharing calibrated ones.
  bool token_scales = false;
  /// Whether a value is the first channels of its key, and is not stored apart.
  bool latent = false;

  [[nodiscard]] DType element(DType activations) const { return codes.value_or(activations); }

  /// The elements from one value to the next.
  [[nodiscard]] std::int64_t value_stride(const Heads& heads) const {
    return latent ? heads.size : heads.value_size();
  }

  bool operator==(const CacheFormat&) const = default;
};

/// One layer's cache. Keys and values are each `[pages, key/value heads, page_tokens, size]`,
/// aligned to 256 bytes. Unused slots and their scales may hold anything, NaN included. In a latent
/// cache, the values' pointers equal the keys'.
struct CachePages {
  std::byte* keys = nullptr;
  std::byte* values = nullptr;
  /// With codes: `[pages, key/value heads, page_tokens]` for tokens, or else `[key/value heads]`.
  float* key_scales = nullptr;
  float* value_scales = nullptr;
};

/// The sizes of a packed batch, which the host knows. `programs` and `scratch_bytes` of a kernel
/// must not depend on `max_keys` beyond what its largest value covers.
struct BatchShape {
  std::int64_t sequences = 0;
  /// New tokens, in all.
  std::int64_t tokens = 0;
  /// Upper bounds, over the sequences, on new tokens and on cached plus new tokens.
  std::int64_t max_new_tokens = 0;
  std::int64_t max_keys = 0;

  bool operator==(const BatchShape&) const = default;
};

/// A packed batch in device memory. Sequence s brings rows `[first_token[s], first_token[s + 1])`,
/// perhaps none, after `cached[s]` earlier tokens. Its token j is in slot `j % page_tokens` of page
/// `page_table[s * table_stride + j / page_tokens]`; entries past its end must not be read.
struct BatchTables {
  const std::int32_t* first_token = nullptr;  ///< `[sequences + 1]`
  const std::int32_t* cached = nullptr;       ///< `[sequences]`
  const std::int32_t* sequence_of = nullptr;  ///< `[tokens]`
  const std::int32_t* positions = nullptr;    ///< `[axes, tokens]`, for the rotation only
  const std::int32_t* lengths = nullptr;      ///< `[sequences]`, for its extension only
  const std::int32_t* page_table = nullptr;
  std::int64_t table_stride = 0;
};

}  // namespace narrowgauge
