#pragma once

#include <cstdint>

#include "layers/row_copy.h"
#include "layers/row_norm.h"

namespace narrowgauge {

/// The RMS norm of a latent vector. The channels that follow it in its row pass the norm by.
class LatentNorm {
 public:
  struct Description {
    /// `[rank]`, on the host.
    Tensor weight;
    float epsilon = 0;
    std::int64_t rank = 0;
    std::int64_t following = 0;
  };

  LatentNorm(const Description& description, Device device);

  /// The output is apart from the input. Neither need be aligned.
  void forward(Context& context, const Activations& input, const Matrix& output) const;

  /// Adds a call of exactly so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  [[nodiscard]] RowCopy rest(std::int64_t rows, DType dtype) const {
    return {.rows = rows, .columns = following_, .dtype = dtype};
  }

  RowNorm norm_;
  std::int64_t rank_;
  std::int64_t following_;
};

}  // namespace narrowgauge
