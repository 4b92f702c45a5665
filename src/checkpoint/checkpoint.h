#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/readers/reader.h"
#include "checkpoint/tensor_files.h"
#include "checkpoint/weight_source.h"

// A model's folder, as transformers writes it.
namespace narrowgauge {

/// Reads config.json.
[[nodiscard]] Json read_config(const std::filesystem::path& folder);

/// The distinct `eos_token_id`s of generation_config.json, if there is one, and of `config`.
[[nodiscard]] std::vector<std::int32_t> read_stop_tokens(const std::filesystem::path& folder,
                                                         const Json& config);

/// A folder's tensors, and the reader for the producer that quantized them, if one did.
class Checkpoint final : public WeightSource {
 public:
  /// An adapter in the folder draws a warning, unless it is the one in `applied_adapter`.
  explicit Checkpoint(const std::filesystem::path& folder,
                      const std::filesystem::path& applied_adapter = {});

  /// Puts a float tensor from elsewhere under this name. A weight displaces codes and scales too.
  void replace(const std::string& name, const StoredTensor& tensor);

  [[nodiscard]] bool contains(const std::string& name) const override;
  [[nodiscard]] std::vector<std::string> names() const override;
  [[nodiscard]] DType type_of(const TensorRequest& request) const override;
  [[nodiscard]] Tensor read(const TensorRequest& request) const override;
  [[nodiscard]] std::string locate(const std::string& name) const override;

  [[nodiscard]] bool is_quantized(const std::string& module) const override;
  [[nodiscard]] bool is_declared_quantized(const std::string& module) const override;
  [[nodiscard]] StoredWeight weight(const WeightRequest& request) const override;
  [[nodiscard]] StoredCacheScales cache_scales(const std::string& attention,
                                               std::int64_t heads) const override;
  [[nodiscard]] bool is_idle_bias(const std::string& name) const override;

  [[nodiscard]] const TensorFiles& files() const { return files_; }
  /// Null for a float checkpoint.
  [[nodiscard]] const Reader* reader() const { return reader_.get(); }
  [[nodiscard]] std::set<std::string> quantized_modules() const;
  /// How many experts one of those holds, if it is a stack.
  [[nodiscard]] std::optional<std::int64_t> experts_in(const std::string& module) const;

 private:
  [[nodiscard]] bool holds_codes(const std::string& name) const;
  [[nodiscard]] bool is_stack_of_codes(const std::string& name) const;
  [[nodiscard]] StoredWeight quantized_weight(const WeightRequest& request) const;
  [[nodiscard]] StoredWeight float_weight(const WeightRequest& request) const;

  std::unique_ptr<const Reader> reader_;
  TensorFiles files_;
  /// About the folder as a whole, and so about each of its weights.
  std::vector<std::string> warnings_;
};

}  // namespace narrowgauge
