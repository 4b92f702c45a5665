#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// Takes a tensor's bytes, in as many pieces as suit the caller.
using ByteSink = std::function<void(std::span<const std::byte>)>;

/// A tensor whose values are made only when its turn comes.
struct OutgoingTensor {
  std::string name;
  /// As safetensors spells it: "BF16".
  std::string_view type_name;
  Shape shape;
  std::int64_t bytes = 0;
  std::function<void(const ByteSink&)> produce;
};

/// A host tensor with any strides.
[[nodiscard]] OutgoingTensor outgoing(std::string name, const Tensor& tensor);

void write_safetensors(const std::filesystem::path& path, std::vector<OutgoingTensor> tensors);

/// `index` counts from 0.
[[nodiscard]] std::string shard_name(std::int64_t index, std::int64_t shards);

/// The text of the index, for shards that have been written.
[[nodiscard]] std::string index_of_shards(const std::filesystem::path& folder, std::int64_t shards);

/// Writes model.safetensors, or else shards of about `shard_bytes` and their index, as transformers
/// does. It replaces no file. Throws `CheckpointError` if the disk fails.
void write_tensors(const std::filesystem::path& folder, std::vector<OutgoingTensor> tensors,
                   std::int64_t shard_bytes = 5'000'000'000);

}  // namespace narrowgauge
