#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/matrix.h"

namespace narrowgauge {

/// Query head h reads key/value head h / group().
struct Heads {
  static constexpr std::int64_t kMaxSize = 256;

  std::int64_t query = 1;
  std::int64_t key_value = 1;
  std::int64_t size = 64;

  [[nodiscard]] std::int64_t group() const { return query / key_value; }
  bool operator==(const Heads&) const = default;
};

/// One layer's cache. Keys and values are each `[pages, key/value heads, page_tokens, head size]`,
/// in the activations' type, aligned to 256 bytes. Unused slots may hold anything, NaN included.
struct CachePages {
  std::byte* keys = nullptr;
  std::byte* values = nullptr;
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
  const std::int32_t* positions = nullptr;    ///< `[tokens]`, for the rotation only
  const std::int32_t* page_table = nullptr;
  std::int64_t table_stride = 0;
};

/// Rotary position embedding. Pair m, of channels m and m + width / 2, turns by the fp32 product of
/// the position and `frequencies[m]`. Channels from `width` on pass unchanged; 0 means no rotation.
struct Rotation {
  std::int64_t width = 0;

  bool operator==(const Rotation&) const = default;
};

/// The pass before attention: rotates queries in place, and stores rotated keys and the values.
struct CacheAppend {
  static constexpr std::string_view kName = "cache_append";

  struct Problem {
    std::int64_t tokens = 0;
    Heads heads;
    DType dtype = DType::f32;
    /// A power of two, 16 or more.
    std::int64_t page_tokens = 64;
    Rotation rotation = {};

    [[nodiscard]] bool empty() const { return tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens, (query + 2 key/value heads) x size]`: all queries, then keys, then values.
    Matrix qkv;
    /// `[rotation.width / 2]`
    const float* frequencies = nullptr;
    BatchTables batch;
    CachePages cache;
  };
};

/// Causal softmax attention of the new tokens over a cache that already holds them.
struct Attention {
  static constexpr std::string_view kName = "attention";

  struct Problem {
    BatchShape batch;
    Heads heads;
    DType dtype = DType::f32;
    std::int64_t page_tokens = 64;
    /// Multiplies each dot product; positive.
    float scale = 1;

    [[nodiscard]] bool empty() const { return batch.tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens, query heads x size]`, as is the output.
    Matrix queries;
    BatchTables batch;
    CachePages cache;
    Matrix output;
  };
};

}  // namespace narrowgauge
