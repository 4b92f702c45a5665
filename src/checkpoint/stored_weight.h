#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "formats/scale_limits.h"
#include "formats/weight_spec.h"

namespace narrowgauge {

struct WeightRequest {
  std::string module;
  /// `[N, K]`. A quantized module can do without, as its tensors tell.
  std::optional<Shape> shape = {};
  /// Whether it is stored as `[K, N]`, if it is not quantized.
  bool transposed = false;
  /// Leaves the activations unquantized, so that their calibration need not be there.
  bool weight_only = false;
};

/// What a weight does to its input; see `WeightTensors`. Only weights that agree in it can merge.
struct InputSide {
  /// Empty unless some input is outside the group of its neighbours.
  std::vector<std::int64_t> groups = {};
  std::vector<float> multipliers = {};
  std::optional<float> scale = {};
  std::int32_t zero_point = 0;
  ScaleLimits limits = {};

  bool operator==(const InputSide&) const = default;
};

using LazyTensor = std::function<Tensor()>;

/// A module's weight as a checkpoint holds it. Its tensors' names, types and shapes have been
/// checked, and the large ones are still unread.
struct StoredWeight {
  WeightSpec spec;
  InputSide input = {};
  /// If it is a stack of experts, how many share its rows.
  std::optional<std::int64_t> experts = {};

  /// The start of a message about its codes.
  std::string location;
  /// The names of all that it is made of.
  std::vector<std::string> tensors = {};
  /// They name no module, so that each can be reported once.
  std::vector<std::string> warnings = {};

  // As in `WeightTensors`. Those that the scheme lacks are null.
  LazyTensor codes = {};
  LazyTensor scales = {};
  LazyTensor zeros = {};
  LazyTensor outer_scales = {};
  /// The stored reciprocal of the outer scale, if that is how it is stored.
  std::optional<float> outer_divisor = {};
  /// The file that the codes may be a view of.
  std::shared_ptr<const MappedFile> file = {};

  /// Throws `CheckpointError` for bad values, except in an unquantized weight.
  [[nodiscard]] QuantizedWeight read() const;

  /// The fp32 matrix that does to an unscaled input what these rows of it do: their values as the
  /// producer computes them, with the input multipliers folded in.
  [[nodiscard]] Tensor plain_values(const QuantizedWeight& rows) const;

  /// Stops rows of its codes from counting as this process's memory, if they are the file's.
  void release(const Tensor& rows) const;

  /// Enough rows to keep all threads busy, and few enough to take little memory.
  [[nodiscard]] std::int64_t band_rows() const;

  /// Calls `visit` on each run of so many rows, in order, and then releases it.
  void for_each_band(std::int64_t rows,
                     const std::function<void(const QuantizedWeight&)>& visit) const;
};

}  // namespace narrowgauge
