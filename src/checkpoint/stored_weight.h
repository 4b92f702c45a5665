#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/expert_stack.h"
#include "checkpoint/mapped_file.h"
#include "core/check.h"
#include "formats/scale_limits.h"
#include "formats/weight_part.h"

namespace narrowgauge {

struct WeightRequest {
  std::string module;
  /// `[N, K]`. A quantized module can do without, as its tensors tell.
  std::optional<Shape> shape = {};
  /// Whether it is stored as `[K, N]`, if it is not quantized.
  bool transposed = false;
  /// Leaves the activations unquantized, so that their calibration need not be there.
  bool weight_only = false;
  /// If the module is a stack of experts. The shape is one expert's.
  std::optional<StackPlace> place = {};

  /// The name of the tensor that a module of its own would have under `suffix`.
  [[nodiscard]] std::string tensor(std::string_view suffix) const {
    return module + (place ? stack_suffix(suffix) : std::string(suffix));
  }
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

/// From codes as they are stored to a part of those that `WeightTensors` wants.
using Unpack = std::function<Tensor(const Tensor& stored, const WeightPart& part)>;

/// A module's weight as a checkpoint holds it. Its tensors' names, types and shapes have been
/// checked, and the large ones are still unread.
struct StoredWeight {
  WeightSpec spec;
  InputSide input = {};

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
  /// For `codes`, which may be packed.
  Unpack unpack = [](const Tensor& plain, const WeightPart& part) { return part_of(plain, part); };
  /// The stored reciprocal of the outer scale, if that is how it is stored.
  std::optional<float> outer_divisor = {};
  /// The file that the codes may be a view of.
  std::shared_ptr<const MappedFile> file = {};
  /// Its parts of a stack's tensors, by name, which the lazy tensors refer to.
  std::shared_ptr<const std::map<std::string, StoredTensor>> stack_parts = {};

  /// Throws `CheckpointError` for bad values, except in an unquantized weight.
  [[nodiscard]] QuantizedWeight read() const;

  /// `part_of` that. It reads the small tensors whole, and of the codes only the part.
  [[nodiscard]] QuantizedWeight read_part(const WeightPart& part) const;

  /// The fp32 matrix that does to an unscaled input what these rows of it do: their values as the
  /// producer computes them, with the input multipliers folded in.
  [[nodiscard]] Tensor plain_values(const QuantizedWeight& rows) const;

  /// Stops rows of its codes from counting as this process's memory, if they are the file's.
  void release(const Tensor& rows) const;

  /// Enough rows to keep all threads busy, and few enough to take little memory.
  [[nodiscard]] std::int64_t band_rows() const;

  /// Calls `visit` on each run of so many rows, of all or of a part, and then releases it.
  void for_each_band(std::int64_t rows, const std::function<void(const QuantizedWeight&)>& visit,
                     const std::optional<WeightPart>& part = {}) const;
};

/// For work on its values, which does not know whose they are when it refuses them.
template <class Work>
auto blaming(const StoredWeight& weight, const Work& work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    throw CheckpointError(concat(weight.location, ": ", error.what()));
  }
}

}  // namespace narrowgauge
