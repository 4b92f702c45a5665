#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "narrowgauge/heads.h"
#include "ops/paged_cache.h"
#include "ops/rotation.h"

namespace narrowgauge {

/// A null weight is one, and a null bias zero.
struct HeadNormTables {
  const float* weight = nullptr;
  const float* bias = nullptr;
};

/// The pass before attention. It clips queries, keys and values, and normalises and then rotates
/// queries and keys, in fp32 with one rounding at the end. Keys and values go to the cache.
///
/// Codes are cast from those fp32 values, to nearest even and saturating. Under a calibrated scale
/// s, code = cast(x * (1 / s)), with the quotient rounded to fp32. A token's own scale is that of a
/// computed row of ops/scaling.h, whose input is one head in fp32: s = a / 127 or a / 448 for the
/// largest magnitude a, above a floor that keeps a head of zeros finite.
struct CacheAppend {
  static constexpr std::string_view kName = "cache_append";

  /// What there is to work on. Operands of the rest are not touched.
  enum class Parts : std::uint8_t { all, queries, keys_and_values };

  struct Problem {
    std::int64_t tokens = 0;
    Heads heads;
    DType dtype = DType::f32;
    CacheFormat cache = {};
    Rotation rotation = {};
    std::optional<HeadNorm> norm = {};
    /// The largest magnitude that is left.
    std::optional<float> clip = {};
    Parts parts = Parts::all;

    [[nodiscard]] bool empty() const { return tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  /// Matrices are `[tokens, heads x size]`, and need only be aligned to their elements.
  struct Operands {
    Matrix queries;
    Matrix keys;
    /// Not read for a latent cache.
    Matrix values;
    /// `queries` itself, or memory apart from the other three.
    Matrix prepared_queries;
    RotationTables rotation = {};
    HeadNormTables query_norm = {};
    HeadNormTables key_norm = {};
    BatchTables batch;
    CachePages cache;
  };
};

}  // namespace narrowgauge
