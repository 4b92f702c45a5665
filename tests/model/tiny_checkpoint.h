#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "narrowgauge/model.h"

namespace narrowgauge::test {

/// A two-block model of odd sizes, which a test may alter before it is written to a folder.
class TinyCheckpoint {
 public:
  static constexpr std::int64_t kVocabulary = 101;
  static constexpr std::int64_t kHidden = 72;
  static constexpr std::int64_t kContext = 4400;

  /// In bf16, with grouped heads that do not add up to the hidden size, biases and its own head.
  [[nodiscard]] static TinyCheckpoint llama();
  /// The same, but the second block has a window of 21.
  [[nodiscard]] static TinyCheckpoint windowed();
  /// In bf16, with latent attention, a dense block and then a mixture of experts.
  [[nodiscard]] static TinyCheckpoint deepseek();
  /// In fp32, with tied embeddings.
  [[nodiscard]] static TinyCheckpoint gpt2();

  /// Writes config.json and, if `shards` is above 1, an index.
  void write(const TemporaryFolder& folder, int shards = 1) const;

  [[nodiscard]] Model load(const LoadOptions& options = {.device = Device::cpu()}) const;

  /// Values are JSON text.
  std::map<std::string, std::string> config;
  NamedTensors tensors;
};

/// A context that counts the device memory that it takes.
struct CountingContext {
  explicit CountingContext(Device device);

  int allocations = 0;
  std::int64_t bytes = 0;
  Context context;
};

using Tokens = std::vector<std::int32_t>;

[[nodiscard]] Tokens random_tokens(std::int64_t count, std::uint64_t seed = 0);

/// `Model::logits`, on a context of its own.
[[nodiscard]] Tensor logits_of(const Model& model, const Tokens& tokens);

/// The largest, over the rows, of the difference's length relative to the expected row's. It is
/// infinite if anything is not a number.
[[nodiscard]] double relative_error(const Tensor& actual, const Tensor& expected);

}  // namespace narrowgauge::test
