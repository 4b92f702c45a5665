#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "layers/dispatch.h"

namespace narrowgauge {

/// A norm and its parameters, `[K]` on the host in any float type.
struct NormWeights {
  Norm norm;
  Tensor weight;
  std::optional<Tensor> bias = {};
};

struct ProjectionOptions {
  std::optional<NormWeights> norm = {};
  /// `[N]`, on the host, in any float type.
  std::optional<Tensor> bias = {};
  Epilogue epilogue = {};
  /// Forces a kernel by name.
  std::string kernel = {};
};

/// What varies between the calls of a projection, less the pointers.
struct CallShape {
  Rows rows;
  DType input = DType::f32;
  DType output = DType::f32;
};

/// The activations of one call; see `Matmul::Operands`.
struct CallOperands {
  Matrix input;
  const float* input_scales = nullptr;
  const std::int32_t* gather = nullptr;
  Matrix residual = {};
  Matrix output;
};

/// A packed weight on a device, with the norm before it and the epilogue after it. Every layer that
/// multiplies by a weight is made of these.
class Projection {
 public:
  Projection(const QuantizedWeight& weight, Device device, const ProjectionOptions& options = {});

  [[nodiscard]] Device device() const { return packed_.device(); }
  [[nodiscard]] const WeightSpec& spec() const { return spec_; }
  [[nodiscard]] std::int64_t packed_bytes() const { return packed_.elements(); }
  [[nodiscard]] QuantizedWeight unpack() const;

  /// An equal projection in memory of its own, much cheaper than packing again.
  [[nodiscard]] Projection clone() const;

  /// For an aligned input.
  [[nodiscard]] Matmul::Problem problem(const CallShape& shape) const;

  /// The kernel that `forward` gives dense rows.
  [[nodiscard]] KernelChoice explain(const CallShape& shape, const Hardware& hardware) const;

  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// Adds every call of up to `largest.rows.count` rows, aligned or not.
  void prepare(Preparation& preparation, const CallShape& largest) const;

 private:
  WeightSpec spec_;
  Tensor packed_;
  std::optional<Norm> norm_;
  std::optional<Tensor> norm_weight_;
  std::optional<Tensor> norm_bias_;
  std::optional<Tensor> bias_;
  Epilogue epilogue_;
  std::string kernel_;
};

}  // namespace narrowgauge
