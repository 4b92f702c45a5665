#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"

namespace narrowgauge {

constexpr std::string_view kIndexFile = "model.safetensors.index.json";

/// True of a broken link too, so that it is reported rather than passed over.
[[nodiscard]] bool is_listed(const std::filesystem::path& path);

/// Ends a message about missing safetensors; empty unless the folder has a pickle.
[[nodiscard]] std::string note_on_pickles(const std::filesystem::path& folder);

/// Why a folder offers no weights to open; empty if it does.
[[nodiscard]] std::string why_no_weights(const std::filesystem::path& folder);

/// The start of a message about a tensor: `FILE: tensor "NAME"`.
[[nodiscard]] std::string locate(const StoredTensor& tensor);

/// The tensors of a folder's safetensors file, or of the shards that its index lists.
class TensorFiles {
 public:
  explicit TensorFiles(const std::filesystem::path& folder);

  /// Only these tensors of the same folder, whose bytes may lie elsewhere.
  [[nodiscard]] TensorFiles with_only(const std::vector<StoredTensor>& tensors) const;

  [[nodiscard]] const std::map<std::string, StoredTensor>& all() const { return tensors_; }
  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// Throws if it is missing.
  [[nodiscard]] const StoredTensor& at(const std::string& name) const;

  /// Also for a tensor that is missing.
  [[nodiscard]] std::string locate(const std::string& name) const;

  /// Puts a tensor from elsewhere under this name. Messages keep its own name and file.
  void put(const std::string& name, const StoredTensor& tensor);

  /// Forgets the tensors of a module, except its bias.
  void forget_weight(const std::string& module);

 private:
  TensorFiles() = default;

  void add_file(const std::filesystem::path& path);
  void add_shards();

  /// The file that says which tensors there are: the index, or the only file.
  std::filesystem::path catalogue_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace narrowgauge
