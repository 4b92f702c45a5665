#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "narrowgauge/context.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge::bench {

/// One weight shape in one scheme, at several row counts.
struct LinearCase {
  Scheme scheme;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  std::vector<std::int64_t> rows;
  /// Of the input and output, and of the weight if the scheme leaves it unquantized.
  DType dtype = DType::bf16;
  Math math = Math::exact;
  /// Forces a kernel by name.
  std::string kernel = {};
};

struct LinearTiming {
  std::int64_t rows = 0;
  /// Empty if the forced kernel refuses these rows, and then nothing is timed.
  std::string kernel = {};
  std::string refusal = {};
  /// From float input, so with the quantization of activations if the scheme has any.
  std::optional<double> seconds = {};
  /// From input that arrives quantized.
  std::optional<double> prequantized_seconds = {};
};

struct LinearResult {
  std::int64_t packed_bytes = 0;
  /// The floor: reading those bytes.
  double read_seconds = 0;
  std::vector<LinearTiming> timings = {};
};

/// Compiles the kernels of all the cases in parallel, which `time_linear` would do one by one.
void prepare_linear(Context& context, const std::vector<LinearCase>& cases);

/// Times a random weight on random input.
[[nodiscard]] LinearResult time_linear(Context& context, const LinearCase& linear);

}  // namespace narrowgauge::bench
