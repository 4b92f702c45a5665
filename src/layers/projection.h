#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/canonical.h"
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
  Math math = Math::exact;
  ScaleLimits limits = {};
  /// Told of each band of an unquantized weight's rows that has been packed and will not be read
  /// again, if the back end can pack in bands.
  std::function<void(const Tensor& rows)> release = {};
};

/// What varies between the calls of a projection, less the pointers.
struct CallShape {
  Rows rows;
  /// A float type.
  DType input = DType::f32;
  DType output = DType::f32;
  /// Whether the input's columns are `CallOperands::column_bytes` apart.
  bool strided = false;
};

/// The activations of one call; see `Matmul::Operands`.
struct CallOperands {
  Matrix input;
  std::int64_t column_bytes = 0;
  const std::int32_t* gather = nullptr;
  Matrix residual = {};
  Matrix output;
};

/// What back ends see of a weight whose groups are even.
[[nodiscard]] WeightSpec packed_spec(const WeightSpec& spec, Math math);

/// A packed weight on a device, with the norm before it and the epilogue after it. Every layer that
/// multiplies by a weight is made of these.
class Projection {
 public:
  Projection(const QuantizedWeight& weight, Device device, const ProjectionOptions& options = {});

  [[nodiscard]] Device device() const { return packed_.device(); }
  /// Of the weight that it was built from.
  [[nodiscard]] const WeightSpec& spec() const { return spec_; }
  [[nodiscard]] std::int64_t packed_bytes() const { return packed_.elements(); }
  [[nodiscard]] QuantizedWeight unpack() const;
  /// An fp32 copy.
  [[nodiscard]] std::optional<Tensor> host_bias() const;

  /// What one row stands for. It must be on the host, and leave the input's columns alone.
  [[nodiscard]] std::vector<float> row_values(std::int64_t row) const;

  /// An equal projection in memory of its own, much cheaper than packing again.
  [[nodiscard]] Projection clone() const;

  /// Another weight's product with the same input, after the same norm.
  [[nodiscard]] Projection sibling(const QuantizedWeight& weight) const;

  /// For an aligned input.
  [[nodiscard]] Matmul::Problem problem(const CallShape& shape) const;

  /// The kernel that `forward` gives dense rows.
  [[nodiscard]] KernelChoice explain(const CallShape& shape, const Hardware& hardware) const;

  /// Empty if the input must be floats.
  [[nodiscard]] std::optional<InputForm> input_form() const;

  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// `input` is known to be sound and to suit `input_form()`.
  void forward(Context& context, const QuantizedTensor& input, DType output_type,
               const Matrix& output) const;

  /// Adds every call of up to `largest.rows.count` rows: aligned or not, and quantized in any form.
  void prepare(Preparation& preparation, const CallShape& largest) const;

 private:
  Projection(const CanonicalWeight& canonical, Device device, const ProjectionOptions& options);

  [[nodiscard]] Matmul::Problem quantized_problem(std::int64_t rows, DType output) const;
  void prepare_quantized(Preparation& preparation, std::int64_t rows, DType output) const;

  [[nodiscard]] TokenScales token_scales(Context& context, const Matmul::Problem& call,
                                         const QuantizedTensor& input) const;

  void check_context(const Context& context) const;
  void check_output(DType output) const;

  /// Adds what belongs to the weight, and runs.
  void multiply(Context& context, const Matmul::Problem& call, Matmul::Operands operands) const;

  WeightSpec spec_;
  WeightSpec packed_spec_;
  WeightRemainder remainder_;
  Epilogue epilogue_;
  std::optional<Norm> norm_;
  std::string kernel_;
  Math math_;
  ScaleLimits limits_;

  // On the device.
  Tensor packed_;
  std::optional<Tensor> norm_weight_;
  std::optional<Tensor> norm_bias_;
  std::optional<Tensor> bias_;
  std::optional<Tensor> column_order_;
  std::optional<Tensor> multipliers_;
  std::optional<Tensor> weight_sums_;
  std::optional<Tensor> channel_offsets_;
  /// The number 1, if activations are quantized: as the token scale of blocks that have no outer
  /// scale, and as a code.
  std::optional<Tensor> unit_scale_;
  std::optional<Tensor> unit_code_;
};

}  // namespace narrowgauge
