#pragma once

#include <cstdint>
#include <string_view>

#include "layers/activations.h"
#include "narrowgauge/attention_options.h"

namespace narrowgauge {

/// A norm of each row on its own, with its tensors on a device.
class RowNorm {
 public:
  struct Description {
    Norm norm;
    std::int64_t columns = 0;
    NormTensors tensors;
  };

  /// `what` names the layer and the norm in errors.
  RowNorm(const Description& description, std::string_view what, Device device);

  /// The output is apart from the input.
  void forward(Context& context, const Activations& input, const Matrix& output) const;

  /// Adds every call of up to so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

  [[nodiscard]] Prologue::Problem problem(std::int64_t rows, DType dtype) const;

 private:
  Norm norm_;
  std::int64_t columns_;
  NormTensors tensors_;
};

}  // namespace narrowgauge
