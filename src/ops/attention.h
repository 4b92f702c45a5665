#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "core/matrix.h"
#include "narrowgauge/scheme.h"
#include "ops/mask.h"
#include "ops/paged_cache.h"
#include "ops/score.h"

namespace narrowgauge {

/// Softmax attention of the new tokens over a cache that already holds their keys, if they have
/// any. A token that sees no key gives zeros.
///
/// Keys that the window hides from every new token count as unused slots, and the page table is not
/// read for a page of nothing else. Keys that only a pattern hides must have finite values.
struct Attend {
  static constexpr std::string_view kName = "attention";

  /// What becomes of the logarithms of the softmax's denominators. With no key and no sink, one is
  /// minus infinity.
  enum class LogSums : std::uint8_t {
    unused,
    written,
    /// They and the output hold the result over other keys, and then that over both sets.
    merged,
  };

  struct Problem {
    BatchShape batch;
    Heads heads;
    DType dtype = DType::f32;
    CacheFormat cache = {};
    Score score = {};
    Mask mask = {};
    LogSums log_sums = LogSums::unused;
    Math math = Math::exact;

    /// Whether a kernel may round to e4m3 each query, scaled so that its largest channel is 448,
    /// and the weights times the values' scales, of which the largest so far then counts as 256 at
    /// most.
    [[nodiscard]] bool may_round_to_e4m3() const {
      return math == Math::fast && cache.codes == DType::e4m3;
    }

    /// The most keys that the new tokens of one sequence see between them.
    [[nodiscard]] std::int64_t max_seen_keys() const {
      return mask.window ? std::min(batch.max_keys, *mask.window + batch.max_new_tokens - 1)
                         : batch.max_keys;
    }

    [[nodiscard]] bool empty() const { return batch.tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens, query heads x size]`, as is the output with the values' size.
    Matrix queries;
    BatchTables batch;
    CachePages cache;
    Matrix output;
    ScoreTables score = {};
    MaskTables mask = {};
    /// `[tokens, query heads]`, natural logarithms.
    float* log_sums = nullptr;
  };
};

}  // namespace narrowgauge
