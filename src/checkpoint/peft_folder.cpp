#include "checkpoint/peft_folder.h"

#include <system_error>

#include "checkpoint/tensor_files.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kA = ".lora_A.weight";
constexpr std::string_view kB = ".lora_B.weight";
constexpr std::string_view kMagnitudes = ".lora_magnitude_vector";

Json read_settings(const fs::path& folder) {
  std::error_code error;
  const bool is_folder = fs::is_directory(folder, error);
  require<CheckpointError>(is_folder, folder.native(), ": is not an adapter's folder: ",
                           error ? error.message() : "it is a file");
  return Json::read(folder / "adapter_config.json");
}

fs::path find_tensors(const fs::path& folder) {
  fs::path file = folder / "adapter_model.safetensors";
  require<CheckpointError>(is_listed(file), folder.native(), ": has no adapter_model.safetensors",
                           note_on_pickles(folder));
  return file;
}

std::string without_wrappers(std::string name) {
  constexpr std::string_view kModel = "base_model.model.";
  constexpr std::string_view kLayer = ".base_layer.";
  if (name.starts_with(kModel)) {
    name.erase(0, kModel.size());
  }
  if (const std::size_t place = name.find(kLayer); place != std::string::npos) {
    name.erase(place, kLayer.size() - 1);
  }
  return name;
}

template <class Key>
void add_once(std::map<Key, StoredTensor>& tensors, const Key& key, const StoredTensor& tensor) {
  const auto [place, is_new] = tensors.emplace(key, tensor);
  require<CheckpointError>(is_new, locate(tensor), " is also there as \"", place->second.name, '"');
}

}  // namespace

PeftFolder::PeftFolder(const fs::path& folder)
    : config_(read_settings(folder)), file_(find_tensors(folder)) {
  for (const StoredTensor& tensor : read_safetensors(file_)) {
    add(tensor);
  }
}

void PeftFolder::add(const StoredTensor& tensor) {
  const std::string name = without_wrappers(tensor.name);
  require<CheckpointError>(tensor.holds_floats(), locate(tensor),
                           " must be F64, F32, F16 or BF16, but is ", tensor.type_name);
  require<CheckpointError>(config_.uses_dora() || !name.ends_with(kMagnitudes), locate(tensor),
                           " is for DoRA, but adapter_config.json does not set \"use_dora\"");
  require<CheckpointError>(name.find(".lora_embedding_") == std::string::npos, locate(tensor),
                           " adapts an embedding, and only linear modules can be; merge the "
                           "adapter with peft");
  for (const std::string_view ending : {kA, kB, kMagnitudes}) {
    if (name.ends_with(ending)) {
      add_once(low_rank_[name.substr(0, name.size() - ending.size())], ending, tensor);
      return;
    }
  }
  add_once(whole_, name, tensor);
}

std::map<std::string, StoredTensor> PeftFolder::lora_modules() const {
  std::map<std::string, StoredTensor> modules;
  for (const auto& [module, tensors] : low_rank_) {
    modules.emplace(module, tensors.begin()->second);
  }
  return modules;
}

const StoredTensor& PeftFolder::checked(const std::string& module, std::string_view ending,
                                        const Shape& shape) const {
  const auto& tensors = low_rank_.at(module);
  require<CheckpointError>(tensors.contains(ending), locate(tensors.begin()->second), " has no \"",
                           module, ending, "\" beside it");
  const StoredTensor& tensor = tensors.at(ending);
  require<CheckpointError>(tensor.shape == shape, locate(tensor), " has shape ", tensor.shape,
                           ", but the model and the rank in adapter_config.json imply ", shape);
  return tensor;
}

StoredLora PeftFolder::lora(const std::string& module, const Shape& weight) const {
  // They lie this way even if the module's own weight is transposed.
  const std::int64_t rank = config_.rank(module);
  StoredLora lora = {.a = checked(module, kA, {rank, weight[1]}),
                     .b = checked(module, kB, {weight[0], rank}),
                     .scale = config_.scale(module)};
  if (config_.uses_dora()) {
    lora.magnitudes = checked(module, kMagnitudes, {weight[0]});
  }
  return lora;
}

}  // namespace narrowgauge
