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
  /// In bytes. It may throw to abandon the work.
  std::function<void(std::int64_t done, std::int64_t total)> progress = {};
};

/// Writes a checkpoint's tensors into the folder `destination` with every quantized module as a
/// float weight, a band of rows at a time. It knows no architecture. Returns warnings.
std::vector<std::string> write_plain_tensors(const std::filesystem::path& source,
                                             const std::filesystem::path& destination,
                                             const PlainOptions& options = {});

}  // namespace narrowgauge
