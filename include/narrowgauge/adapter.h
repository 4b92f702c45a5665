#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "narrowgauge/context.h"

namespace narrowgauge {

class Linear;

/// A low-rank change to n adjacent outputs of a layer: their weight W becomes W + scale B A. The
/// tensors are finite, on the host, and of any float type.
struct AdapterPart {
  /// `[rank, K]`. The rank may be 0.
  Tensor a;
  /// `[n, rank]`.
  Tensor b;
  /// LoRA's alpha / rank.
  float scale = 1;
  /// `[n]`, for DoRA: the length to which each row of that sum is scaled. The bias is not scaled.
  std::optional<Tensor> magnitudes = {};
  std::int64_t first_output = 0;
};

/// LoRA or DoRA for one layer, on its device. The layer's weight stays as it is. Immutable; copies
/// share their memory.
class Adapter {
 public:
  /// There is at least one part, and no two overlap. Outputs that none covers are left alone. A GPU
  /// keeps the matrices in the type that they share, or else in fp32; it is fastest if that is the
  /// type of the layer's input.
  Adapter(const Linear& layer, const std::vector<AdapterPart>& parts);

  /// Extends what `Linear::prepare` promises for these arguments to calls with this adapter.
  void prepare(Context& context, std::int64_t max_rows, DType dtype,
               std::optional<DType> output_dtype = {}) const;

  struct Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Adjacent rows of a call, and their adapter if they have one.
struct AdapterRun {
  std::int64_t rows = 0;
  std::optional<Adapter> adapter = {};
};

}  // namespace narrowgauge
