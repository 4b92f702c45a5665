#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight_source.h"

// A model's folder, as transformers writes it.
namespace narrowgauge {

/// Reads config.json. Throws if the folder declares its weights to be quantized.
[[nodiscard]] Json read_config(const std::filesystem::path& folder);

/// The distinct `eos_token_id`s of generation_config.json, if there is one, and of `config`.
[[nodiscard]] std::vector<std::int32_t> read_stop_tokens(const std::filesystem::path& folder,
                                                         const Json& config);

/// The float tensors of model.safetensors, or of the shards that an index lists.
class FloatCheckpoint final : public WeightSource {
 public:
  explicit FloatCheckpoint(const std::filesystem::path& folder);

  [[nodiscard]] bool contains(const std::string& name) const override;
  [[nodiscard]] std::vector<std::string> names() const override;
  [[nodiscard]] DType type_of(const TensorRequest& request) const override;
  [[nodiscard]] Tensor read(const TensorRequest& request) const override;
  [[nodiscard]] std::string locate(const std::string& name) const override;

 private:
  void add_file(const std::filesystem::path& path);
  void add_shards();

  /// The file that says which tensors there are: the index, or the only file.
  std::filesystem::path catalogue_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace narrowgauge
