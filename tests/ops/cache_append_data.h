#pragma once

#include <cstdint>
#include <vector>

#include "ops/paged_batch.h"

namespace narrowgauge::test {

/// The seeded operands of a case of `CacheAppend`, on the host.
struct CacheAppendData {
  explicit CacheAppendData(const CacheAppendCase& entry);

  /// Of the queries' norm or of the keys'. Either may be empty.
  struct NormParameters {
    std::vector<float> weight;
    std::vector<float> bias;
  };

  /// What a run leaves. Pools are whole, so slots that were not appended to still hold poison.
  struct Results {
    Tensor queries;
    Tensor keys;
    Tensor values;
    /// One to a row.
    Tensor key_scales;
    Tensor value_scales;
  };

  /// `problem` is the case's own, or one with another type and without codes. Fails the test if
  /// the keys or values that were given have changed.
  [[nodiscard]] Results run(Rig& rig, const CacheAppend::Problem& problem) const;

  const CacheAppendCase& entry;
  PagedBatch batch;
  /// Queries, keys and values side by side. The second token is all zeros.
  Tensor qkv;
  /// `[axes, tokens]`.
  std::vector<std::int32_t> positions;
  std::vector<float> frequencies;
  std::vector<std::int32_t> pair_axes;
  NormParameters query_norm;
  NormParameters key_norm;
  /// Calibrated ones, under which some values saturate.
  std::vector<float> key_scales;
  std::vector<float> value_scales;
};

}  // namespace narrowgauge::test
