#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "narrowgauge/heads.h"
#include "narrowgauge/mask.h"
#include "narrowgauge/parallel.h"
#include "narrowgauge/rope.h"
#include "narrowgauge/scheme.h"
#include "narrowgauge/tensor.h"

// Query i and key j count from the start of their sequence. Tensors are finite, on the host, and of
// any float type.
namespace narrowgauge {

/// Absent, they are 1 and 0.
struct NormTensors {
  std::optional<Tensor> weight = {};
  std::optional<Tensor> bias = {};
};

/// Tensors of `[heads, size]` may also be flat.
struct QueryKeyNorm {
  HeadNorm norm = {};
  NormTensors query = {};
  NormTensors key = {};
};

/// Adds slope x (j - i).
struct AlibiBias {
  /// `[query heads]`; see `alibi_slopes`.
  Tensor slopes;
};

/// T5's classes of distance: half of them hold one distance each, and the rest widen geometrically
/// up to `max_distance`.
struct RelativeBuckets {
  std::int64_t count = 32;
  std::int64_t max_distance = 128;
  /// Whether later keys have half of the buckets, as in an encoder, or all fall in bucket 0.
  bool two_sided = true;
};

/// Adds the weight of the bucket that j - i falls in.
struct RelativeBias {
  /// `[buckets, query heads]`, as T5 stores them.
  Tensor weights;
  RelativeBuckets buckets = {};
};

/// Adds `table[head, i, j]`.
struct PairBias {
  /// `[query heads, n, n]`. A longer sequence than n is an error.
  Tensor table;
};

/// What becomes of a dot product on its way to the softmax, in this order.
struct ScoreOptions {
  /// Multiplies it; by default 1 / sqrt(head size).
  std::optional<float> scale = {};
  /// So does max(1, ln(i + 1) / ln(logn_length)).
  std::optional<std::int64_t> logn_length = {};
  /// x becomes softcap x tanh(x / softcap).
  std::optional<float> softcap = {};
  std::variant<std::monostate, AlibiBias, RelativeBias, PairBias> bias = {};
  /// `[query heads]`: one more score for each softmax, which has no value.
  std::optional<Tensor> sinks = {};
};

/// In the order in which they apply.
struct AttentionOptions {
  Heads heads;
  /// Whether a value is the first channels of its key, which is then all that is cached.
  bool latent = false;
  /// Limits the magnitude of queries, keys and values, but for those of cross attention's encoder.
  std::optional<float> clip = {};
  std::optional<QueryKeyNorm> norm = {};
  std::optional<Rope> rope = {};
  ScoreOptions score = {};
  MaskOptions mask = {};
  /// Over an e4m3 cache, `fast` permits rounding queries and the softmax's weights to e4m3 too.
  Math math = Math::exact;
  /// The options above describe the whole layer, of which this rank runs a share.
  Parallel parallel = {};
};

}  // namespace narrowgauge
