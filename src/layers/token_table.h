#pragma once

#include <cstdint>
#include <variant>

#include "layers/projection.h"

namespace narrowgauge {

/// Whether single rows of a weight that is packed for this device are quick to read.
[[nodiscard]] bool has_cheap_rows(Device device);

/// A row of floats for each token. On the host it may be a packed weight, so that a quantized table
/// stays small, and one that is tied to the head takes no memory at all.
class TokenTable {
 public:
  /// What `Embedding` takes: row `indices[i]` of `table` is that of the i-th token.
  struct Rows {
    Matrix table;
    const std::int32_t* indices = nullptr;
  };

  /// Of a float type, on any device.
  explicit TokenTable(const Tensor& dense) : rows_(dense), dtype_(dense.dtype()) {}

  /// Shares the projection's memory, and rounds its rows to `dtype`.
  TokenTable(const Projection& packed, DType dtype) : rows_(packed), dtype_(dtype) {}

  [[nodiscard]] DType dtype() const { return dtype_; }

  /// The result may lie in `Scratch::layer`.
  [[nodiscard]] Rows look_up(Context& context, const std::int32_t* tokens,
                             std::int64_t count) const;

  void prepare(Preparation& preparation, std::int64_t count) const;

 private:
  [[nodiscard]] std::int64_t row_bytes() const;
  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t count) const;

  std::variant<Tensor, Projection> rows_;
  DType dtype_;
};

}  // namespace narrowgauge
