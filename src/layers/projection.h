#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "layers/dispatch.h"
#include "layers/input_split.h"
#include "layers/packed_weights.h"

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
  ReleaseRows release = {};
  /// For the packed weight.
  Allocator allocator = {};
  /// If the weight is one rank's share of the inputs. There is then no norm and no epilogue.
  std::optional<InputSplit> split = {};
};

/// What varies between the calls of a projection, less the pointers.
struct CallShape {
  Rows rows;
  /// A float type.
  DType input = DType::f32;
  DType output = DType::f32;
  /// Whether the input's columns are `CallOperands::column_bytes` apart.
  bool strided = false;
  /// Whether the norm has been applied to the input already.
  bool skips_norm = false;
  /// Whether the epilogue ends after the bias, so that something can still be added.
  bool skips_activation = false;
};

/// The activations of one call; see `Matmul::Operands`.
struct CallOperands {
  Matrix input;
  std::int64_t column_bytes = 0;
  const std::int32_t* gather = nullptr;
  Matrix residual = {};
  Matrix output;
  /// Both only with experts.
  ExpertRanges ranges = {};
  const std::int32_t* row_experts = nullptr;
};

/// A packed weight on a device, or a stack of experts' weights, with the norm before it and the
/// epilogue after it. Every layer that multiplies by a weight is made of these.
class Projection {
 public:
  Projection(const QuantizedWeight& weight, Device device, const ProjectionOptions& options = {});

  /// The weights have their biases, so that of the options is ignored.
  Projection(PackedWeights weights, const ProjectionOptions& options);

  [[nodiscard]] Device device() const { return weights_.packed.device(); }
  /// Of the weight that it was built from.
  [[nodiscard]] const WeightSpec& spec() const { return weights_.remainder.spec; }
  [[nodiscard]] const PackedWeights& weights() const { return weights_; }
  [[nodiscard]] std::int64_t packed_bytes() const { return weights_.packed.elements(); }
  /// Null unless the inputs are split.
  [[nodiscard]] Collectives* input_ranks() const { return split_ ? split_->ranks.get() : nullptr; }
  /// This and the next two are for a single weight.
  [[nodiscard]] QuantizedWeight unpack() const;
  /// An fp32 copy.
  [[nodiscard]] std::optional<Tensor> host_bias() const;

  /// What one row stands for. It must be on the host, and leave the input's columns alone.
  [[nodiscard]] std::vector<float> row_values(std::int64_t row) const;

  /// An equal projection in memory of its own, much cheaper than packing again.
  [[nodiscard]] Projection clone() const;

  /// Another weight's product with the same input, after the same norm and split alike.
  [[nodiscard]] Projection sibling(const QuantizedWeight& weight) const;

  /// For an aligned input.
  [[nodiscard]] Matmul::Problem problem(const CallShape& shape) const;

  /// What is left of that to this rank.
  [[nodiscard]] Matmul::Problem own_product(const CallShape& shape) const;

  /// The kernel that `forward` gives dense rows.
  [[nodiscard]] KernelChoice explain(const CallShape& shape, const Hardware& hardware) const;

  /// Whether that kernel leaves the prologue to a pass of its own.
  [[nodiscard]] bool stages_input(const CallShape& shape, const Hardware& hardware) const;

  /// Empty if the input must be floats.
  [[nodiscard]] std::optional<InputForm> input_form() const;

  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// `input` is known to be sound and to suit `input_form()`.
  void forward(Context& context, const QuantizedTensor& input, DType output_type,
               const Matrix& output) const;

  /// Adds exactly one call, which `problem` gave.
  void prepare_call(Preparation& preparation, const Matmul::Problem& call) const;

  /// Adds every call of up to `largest.rows.count` rows: aligned or not, and quantized in any form.
  void prepare(Preparation& preparation, const CallShape& largest) const;

 private:
  [[nodiscard]] Matmul::Problem quantized_problem(std::int64_t rows, DType output) const;
  void prepare_quantized(Preparation& preparation, std::int64_t rows, DType output) const;

  [[nodiscard]] TokenScales token_scales(Context& context, const Matmul::Problem& call,
                                         const QuantizedTensor& input) const;

  void settle_split();
  void check_context(const Context& context) const;
  void check_output(DType output) const;

  /// Adds what belongs to the weight, and runs.
  void multiply(Context& context, const Matmul::Problem& call, Matmul::Operands operands) const;

  PackedWeights weights_;
  Epilogue epilogue_;
  std::optional<Norm> norm_;
  std::string kernel_;
  Math math_;
  ScaleLimits limits_;
  std::optional<InputSplit> split_;

  // On the device.
  std::optional<Tensor> norm_weight_;
  std::optional<Tensor> norm_bias_;
  /// The number 1, if activations are quantized: as the token scale of blocks that have no outer
  /// scale, and as a code.
  std::optional<Tensor> unit_scale_;
  std::optional<Tensor> unit_code_;
};

}  // namespace narrowgauge
