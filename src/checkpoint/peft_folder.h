#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/lora_config.h"
#include "checkpoint/safetensors.h"

namespace narrowgauge {

/// What an adapter adds to one linear module. The tensors have been checked, but not read.
struct StoredLora {
  StoredTensor a;
  StoredTensor b;
  std::optional<StoredTensor> magnitudes = {};
  float scale = 1;
};

/// An adapter's folder, as peft writes it. Names are those of the model that was trained.
class PeftFolder {
 public:
  explicit PeftFolder(const std::filesystem::path& folder);

  [[nodiscard]] const LoraConfig& config() const { return config_; }
  [[nodiscard]] const std::filesystem::path& file() const { return file_; }

  /// Of each module that has low-rank tensors, one of them.
  [[nodiscard]] std::map<std::string, StoredTensor> lora_modules() const;

  /// For a module whose weight is `[N, K]`. Throws if a tensor is missing or does not fit.
  [[nodiscard]] StoredLora lora(const std::string& module, const Shape& weight) const;

  /// All other tensors, by their names without peft's wrappers: "model.norm.weight".
  [[nodiscard]] const std::map<std::string, StoredTensor>& whole_tensors() const { return whole_; }

 private:
  void add(const StoredTensor& tensor);
  [[nodiscard]] const StoredTensor& checked(const std::string& module, std::string_view ending,
                                            const Shape& shape) const;

  LoraConfig config_;
  std::filesystem::path file_;
  /// By module, and then by the rest of the name.
  std::map<std::string, std::map<std::string_view, StoredTensor>> low_rank_;
  std::map<std::string, StoredTensor> whole_;
};

}  // namespace narrowgauge
