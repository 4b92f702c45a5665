#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/readers/producers.h"

// What the config of compressed-tensors means, in this library's terms.
namespace narrowgauge::compressed_tensors {

/// One operand's `QuantizationArgs`.
struct Arguments {
  /// Its element type may be wider than `bits`.
  Quantization format;
  int bits = 8;
  /// Whether the checkpoint holds its scales, or at least the outer one.
  bool is_static = true;
  bool act_order = false;
};

struct Group {
  std::vector<std::string> targets;
  /// None if its modules' weights are stored as floats.
  std::optional<Arguments> weights = {};
  std::optional<Arguments> inputs = {};
  /// Whether such floats are meant to be rounded each time that they are used.
  bool simulates_weights = false;
  bool quantizes_outputs = false;
};

/// Throws for sparse and transformed checkpoints, and for formats that are not read.
[[nodiscard]] std::vector<Group> read_groups(const Json& settings);

}  // namespace narrowgauge::compressed_tensors
