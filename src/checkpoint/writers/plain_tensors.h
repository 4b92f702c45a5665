#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/writers/safetensors_writer.h"

// A checkpoint's tensors as a float model has them.
namespace narrowgauge {

struct PlainTypes {
  /// Of the modules that were quantized.
  DType decoded = DType::f32;
  /// Of all other floats, unless they keep their own.
  std::optional<DType> floats = {};
};

struct PlainTensors {
  std::vector<OutgoingTensor> tensors;
  std::set<std::string> warnings;
};

/// Every quantized module becomes a float weight, and scales of activations and caches are left
/// out. Nothing is read yet, so the result must not outlive the checkpoint.
[[nodiscard]] PlainTensors plain_tensors(const Checkpoint& checkpoint,
                                         const std::string& model_type, const PlainTypes& types);

/// GPT-2 and its kin keep the float weights of some modules as `[K, N]`.
[[nodiscard]] bool is_stored_transposed(const std::string& model_type, const std::string& module);

/// Rounds fp32 values, and throws if one would turn infinite. `location` starts the message.
[[nodiscard]] Tensor narrowed(const Tensor& values, DType type, const std::string& location);

}  // namespace narrowgauge
