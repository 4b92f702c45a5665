#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "narrowgauge/dtype.h"

namespace narrowgauge {

struct PlainOptions {
  /// A float type. Only fp32 holds every value.
  DType dtype = DType::f32;
  /// Replaces an existing output, once the new one is complete.
  bool force = false;
  /// In bytes. It may throw to abandon the work.
  std::function<void(std::int64_t done, std::int64_t total)> progress = {};
};

/// Writes a copy of a checkpoint with every quantized module as a float weight, a band of rows at a
/// time. It knows no architecture. Returns warnings.
std::vector<std::string> write_plain_checkpoint(const std::filesystem::path& source,
                                                const std::filesystem::path& output,
                                                const PlainOptions& options = {});

}  // namespace narrowgauge
