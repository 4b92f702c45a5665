#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "formats/canonical.h"
#include "narrowgauge/context.h"

namespace narrowgauge {

/// One expert's part in a product, on the host.
struct ExpertWeight {
  QuantizedWeight weight;
  /// `[N]`, in any float type.
  std::optional<Tensor> bias = {};
};

/// Gives one expert's weight, which is dropped before the next is asked for. Experts are asked for
/// in order, and from the first again if they turn out not to be alike.
using ExpertReader = std::function<ExpertWeight(std::int64_t expert)>;

/// Told of each band of an unquantized weight's rows that has been packed and will not be read
/// again, if the back end can pack in bands.
using ReleaseRows = std::function<void(const Tensor& rows)>;

/// What back ends see of a weight whose groups are even.
[[nodiscard]] WeightSpec packed_spec(const WeightSpec& spec, Math math);

/// All that a product reads of one weight, or of a stack of experts' weights, on a device. See
/// `Matmul::Operands` and `Input` for how a stack is laid out.
struct PackedWeights {
  struct Stack {
    std::int64_t experts = 1;
    /// Nothing, if this expert cannot be part of a stack.
    std::function<std::optional<ExpertWeight>(std::int64_t expert)> read;
    /// Reads only the first expert, and copies it on the device.
    bool repeats_first = false;
    Math math = Math::exact;
    Allocator allocator = {};
    /// The experts that other ranks have, whose rows pass the prologue too.
    std::int64_t foreign_before = 0;
    std::int64_t foreign_after = 0;
  };

  struct Single {
    ExpertWeight given;
    Math math = Math::exact;
    Allocator allocator = {};
    ReleaseRows release = {};
  };

  /// Empty unless one product can serve them all: if they differ in their format or their static
  /// zero points, or only some have a static scale.
  [[nodiscard]] static std::optional<PackedWeights> stack(const Stack& stack, Device device);

  [[nodiscard]] static PackedWeights single(const Single& single, Device device);

  /// As it was built, the first expert's if there are several.
  WeightRemainder remainder;
  /// What the back end sees.
  WeightSpec spec;
  /// `u8 [experts, bytes]`.
  Tensor packed;
  std::optional<Tensor> bias = {};
  std::optional<Tensor> weight_sums = {};
  std::optional<Tensor> channel_offsets = {};

  /// Whether the three below have an entry for each expert, because they differ among them.
  bool prologue_by_expert = false;
  std::optional<Tensor> column_order = {};
  std::optional<Tensor> multipliers = {};
  std::optional<Tensor> input_scales = {};
};

}  // namespace narrowgauge
