#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <system_error>
#include <tuple>

#include "core/check.h"
#include "core/matrix.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr std::size_t kMaxStopTokens = 1024;

/// True of a broken link too, so that it is reported rather than passed over.
bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

void refuse_quantized(const fs::path& folder, const Json& config) {
  constexpr std::string_view kAdvice =
      "; checkpoints that are already quantized cannot be loaded yet, so load the unquantized "
      "model with a scheme";
  for (const Json& section : {config, config["text_config"]}) {
    for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
      require<CheckpointError>(!section[key].present(), (folder / "config.json").native(),
                               ": has \"", key, '"', kAdvice);
    }
  }
  for (const char* file : {"hf_quant_config.json", "quantize_config.json", "quant_config.json"}) {
    require<CheckpointError>(!is_listed(folder / file), folder.native(), ": has ", file, kAdvice);
  }
}

[[noreturn]] void report_no_weights(const fs::path& folder) {
  constexpr auto kPickles = std::to_array<std::string_view>({".bin", ".pt", ".pth", ".ckpt"});
  const std::string problem =
      concat(folder.native(), ": has neither ", kSingleFile, " nor ", kIndexFile);
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path file = entry.path().filename();
    require<CheckpointError>(std::ranges::count(kPickles, file.extension().native()) == 0, problem,
                             "; ", file.native(),
                             " is a pickle, which can run code and is never opened, so convert "
                             "it to safetensors");
  }
  throw CheckpointError(problem);
}

/// Judged by the name alone, because a hub cache links each file to a place outside the folder.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::count(name, fs::path("..")) == 0;
}

}  // namespace

Json read_config(const fs::path& folder) {
  std::error_code error;
  const bool is_folder = fs::is_directory(folder, error);
  require<CheckpointError>(is_folder, folder.native(),
                           ": is not a model's folder: ", error ? error.message() : "it is a file");
  Json config = Json::read(folder / "config.json");
  refuse_quantized(folder, config);
  return config;
}

std::vector<std::int32_t> read_stop_tokens(const fs::path& folder, const Json& config) {
  using Limits = std::numeric_limits<std::int32_t>;
  std::set<std::int32_t> tokens;
  const auto collect = [&tokens](const Json& file) {
    const Json ids = file["eos_token_id"];
    if (!ids.present()) {
      return;
    }
    for (const Json& id : ids.is_list() ? ids.items(kMaxStopTokens) : std::vector{ids}) {
      tokens.insert(static_cast<std::int32_t>(id.integer({Limits::min(), Limits::max()})));
    }
  };

  collect(config);
  if (const fs::path path = folder / "generation_config.json"; is_listed(path)) {
    collect(Json::read(path));
  }
  return {tokens.begin(), tokens.end()};
}

FloatCheckpoint::FloatCheckpoint(const fs::path& folder) {
  if (is_listed(folder / kSingleFile)) {
    catalogue_ = folder / kSingleFile;
    add_file(catalogue_);
  } else if (is_listed(folder / kIndexFile)) {
    catalogue_ = folder / kIndexFile;
    add_shards();
  } else {
    report_no_weights(folder);
  }
}

void FloatCheckpoint::add_file(const fs::path& path) {
  for (const StoredTensor& tensor : read_safetensors(path)) {
    const auto [place, is_new] = tensors_.emplace(tensor.name, tensor);
    require<CheckpointError>(is_new, path.native(), ": tensor \"", tensor.name, "\" is also in ",
                             place->second.path.native());
  }
}

void FloatCheckpoint::add_shards() {
  const Json weight_map = Json::read(catalogue_)["weight_map"];
  std::set<fs::path> opened;
  for (const std::string& name : weight_map.keys()) {
    const Json shard = weight_map[name];
    const fs::path file = shard.text();
    shard.expect(stays_inside(file), "name a file inside the model's folder");

    const fs::path path = catalogue_.parent_path() / file.lexically_normal();
    if (opened.insert(path).second) {
      require<CheckpointError>(is_listed(path), path.native(), ": is missing, though ", kIndexFile,
                               " puts tensor \"", name, "\" there");
      add_file(path);
    }
    require<CheckpointError>(contains(name) && tensors_.at(name).path == path, path.native(),
                             ": lacks tensor \"", name, "\", though ", kIndexFile,
                             " puts it there");
  }
}

bool FloatCheckpoint::contains(const std::string& name) const {
  return tensors_.contains(name);
}

std::vector<std::string> FloatCheckpoint::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) {
    names.push_back(name);
  }
  return names;
}

DType FloatCheckpoint::type_of(const TensorRequest& request) const {
  const std::string subject = locate(request.name);
  require<CheckpointError>(contains(request.name), subject, " is missing");
  const StoredTensor& tensor = tensors_.at(request.name);
  if (!tensor.dtype || !is_float(*tensor.dtype)) {
    throw CheckpointError(concat(subject, " must be F32, F16 or BF16, but is ", tensor.type_name));
  }

  Shape expected = request.shape;
  if (request.transposed) {
    std::ranges::reverse(expected);
  }
  require<CheckpointError>(tensor.shape == expected, subject, " has shape ", tensor.shape,
                           ", but config.json implies ", expected);
  return *tensor.dtype;
}

Tensor FloatCheckpoint::read(const TensorRequest& request) const {
  std::ignore = type_of(request);
  const Tensor tensor = tensors_.at(request.name).load();
  return request.transposed ? tensor.transposed() : tensor;
}

std::string FloatCheckpoint::locate(const std::string& name) const {
  const fs::path& file = contains(name) ? tensors_.at(name).path : catalogue_;
  return concat(file.native(), ": tensor \"", name, '"');
}

}  // namespace narrowgauge
