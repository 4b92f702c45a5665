#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "narrowgauge/adapter.h"
#include "narrowgauge/context.h"
#include "narrowgauge/operations.h"
#include "narrowgauge/parallel.h"
#include "narrowgauge/quantized_weight.h"

namespace narrowgauge {

/// Which kernel a problem gets, and why those before it in the back end's list said no.
struct KernelChoice {
  struct Refusal {
    std::string kernel;
    std::string reason;
  };

  std::string kernel;
  /// Whether the input is first normalised, quantized or aligned in a pass of its own.
  bool stages_input = false;
  std::vector<Refusal> refusals;
};

struct LinearOptions {
  /// `[N]`, on the host, in any float type.
  std::optional<Tensor> bias = {};
  /// Runs this kernel or throws its refusal. Names may change between releases; see `explain`.
  std::string kernel = {};
  Math math = Math::exact;
  /// Where the packed weight gets its memory; by default, from the device.
  Allocator allocator = {};
  /// The ranks among which K is split. The weight is then this rank's `row_parallel_shard`, and `x`
  /// the matching columns. Every rank gives the whole bias, and gets the whole `y`.
  std::shared_ptr<Collectives> input_ranks = {};
};

/// The arguments with which `quantize`, `norm` and `gated_activation` give a layer the very input
/// that it would have made of floats.
struct InputForm {
  QuantizedFormat format;
  QuantizeOptions options;
  /// Whether the input must have `sums` too, as it must for QServe's offsets per channel.
  bool needs_sums = false;
};

/// y = x Wᵀ + bias, on a weight packed for one device. Immutable; copies share the weight.
class Linear {
 public:
  Linear(const QuantizedWeight& weight, Device device, const LinearOptions& options = {});

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t out_features() const;
  [[nodiscard]] std::int64_t in_features() const;

  /// The codes and scales that the layer was built from, exactly.
  [[nodiscard]] QuantizedWeight weight() const;

  /// `x` is `[..., K]` and `y` `[..., N]`, each fp32, fp16 or bf16, and they must not overlap.
  /// The last axis must be contiguous and the others must amount to one row stride, except that a
  /// matrix `x` may have any strides. With int8 activations and no bias, `y` may be `i32`: the sums
  /// of the integer products, unscaled.
  ///
  /// `adapters`, unless empty, cover all rows in order, and each was built for this layer.
  void forward(Context& context, const Tensor& x, const Tensor& y,
               std::span<const AdapterRun> adapters = {}) const;

  /// Empty if the layer takes only floats: if its scheme leaves activations unquantized, or its
  /// weight reorders or multiplies them first.
  [[nodiscard]] std::optional<InputForm> input_form() const;

  /// `x` has the format of `input_form()`, except that its outermost scale may be for each token or
  /// for the tensor, that fp32 scales may be fp16 or bf16, and that block scales may be in any
  /// layout. Adapters see it dequantized to the type of `y`.
  void forward(Context& context, const QuantizedTensor& x, const Tensor& y,
               std::span<const AdapterRun> adapters = {}) const;

  /// Compiles kernels and reserves scratch. After it, `forward` on up to `max_rows` rows neither
  /// compiles, takes device memory nor synchronizes, if `x` is of `dtype` or quantized and `y` is
  /// of `output_dtype`, by default `dtype`. Call it for each pair of types that will be used.
  void prepare(Context& context, std::int64_t max_rows, DType dtype,
               std::optional<DType> output_dtype = {}) const;

  /// The kernel that `forward` gives so many dense rows, with `x` and `y` of `dtype`.
  [[nodiscard]] KernelChoice explain(Context& context, std::int64_t rows, DType dtype) const;

  struct Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// A call of a `Linear`, described without weights or a device.
struct LinearProblem {
  Scheme scheme;
  std::int64_t rows = 1;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  /// Of the input and output, and of the weight if the scheme leaves it unquantized.
  DType dtype = DType::bf16;
  Math math = Math::exact;
};

[[nodiscard]] KernelChoice explain(const LinearProblem& problem, const Hardware& hardware);

}  // namespace narrowgauge
