#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "ops/mask.h"
#include "ops/rotation.h"
#include "ops/score.h"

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
  const std::int32_t* lengths = nullptr;      ///< `[sequences]`, for its extension only
  const std::int32_t* page_table = nullptr;
  std::int64_t table_stride = 0;
};

/// An RMSNorm of each query head and each key head on its own.
struct HeadNorm {
  float epsilon = 1e-6F;

  bool operator==(const HeadNorm&) const = default;
};

/// The pass before attention. It normalises and then rotates queries and keys, in fp32 with one
/// rounding at the end. Queries stay in place; keys and values go to the cache.
struct CacheAppend {
  static constexpr std::string_view kName = "cache_append";

  struct Problem {
    std::int64_t tokens = 0;
    Heads heads;
    DType dtype = DType::f32;
    /// A power of two, 16 or more.
    std::int64_t page_tokens = 64;
    Rotation rotation = {};
    std::optional<HeadNorm> norm = {};

    [[nodiscard]] bool empty() const { return tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens, (query + 2 key/value heads) x size]`: all queries, then keys, then values.
    Matrix qkv;
    /// The table of `Rotation::frequency`.
    const float* frequencies = nullptr;
    /// Both `[size]`, if there is a norm.
    const float* query_norm_weight = nullptr;
    const float* key_norm_weight = nullptr;
    BatchTables batch;
    CachePages cache;
  };
};

/// Softmax attention of the new tokens over a cache that already holds their keys, if they have
/// any. A token that sees no key gives zeros.
///
/// Keys that the window hides from every new token count as unused slots, and the page table is not
/// read for a page of nothing else. Keys that only a pattern hides must have finite values.
struct Attention {
  static constexpr std::string_view kName = "attention";

  struct Problem {
    BatchShape batch;
    Heads heads;
    DType dtype = DType::f32;
    std::int64_t page_tokens = 64;
    Score score = {};
    Mask mask = {};

    /// The most keys that the new tokens of one sequence see between them.
    [[nodiscard]] std::int64_t max_seen_keys() const {
      return mask.window ? std::min(batch.max_keys, *mask.window + batch.max_new_tokens - 1)
                         : batch.max_keys;
    }

    [[nodiscard]] bool empty() const { return batch.tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens, query heads x size]`, as is the output.
    Matrix queries;
    BatchTables batch;
    CachePages cache;
    Matrix output;
    ScoreTables score = {};
    MaskTables mask = {};
  };
};

}  // namespace narrowgauge
