#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <limits>
#include <set>
#include <system_error>
#include <tuple>

#include "core/check.h"
#include "core/matrix.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxStopTokens = 1024;

}  // namespace

Json read_config(const fs::path& folder) {
  std::error_code error;
  const bool is_folder = fs::is_directory(folder, error);
  require<CheckpointError>(is_folder, folder.native(),
                           ": is not a model's folder: ", error ? error.message() : "it is a file");
  require<CheckpointError>(
      is_listed(folder / "config.json") || !is_listed(folder / "adapter_config.json"),
      folder.native(),
      ": holds an adapter and no config.json; name the model that it was trained "
      "on, and this folder as the adapter");
  return Json::read(folder / "config.json");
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
  collect(config["text_config"]);
  if (const fs::path path = folder / "generation_config.json"; is_listed(path)) {
    collect(Json::read(path));
  }
  return {tokens.begin(), tokens.end()};
}

Checkpoint::Checkpoint(const fs::path& folder, const fs::path& applied_adapter)
    : reader_(declared_reader(folder)), files_(folder) {
  if (!reader_) {
    reader_ = undeclared_reader(files_);
  }
  // transformers applies it unasked.
  const fs::path adapter = folder / "adapter_config.json";
  if (std::error_code error;
      is_listed(adapter) && !fs::equivalent(folder, applied_adapter, error)) {
    warnings_.push_back(adapter.native() +
                        ": the adapter is not applied, unless it was merged; "
                        "to apply it, name its folder as the adapter too");
  }
}

void Checkpoint::replace(const std::string& name, const StoredTensor& tensor) {
  const std::string module = name.substr(0, name.rfind('.'));
  if (name == module + ".weight" && is_quantized(module)) {
    files_.forget_weight(module);
  }
  files_.put(name, tensor);
}

bool Checkpoint::contains(const std::string& name) const {
  return files_.contains(name);
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(files_.all().size());
  for (const auto& [name, tensor] : files_.all()) {
    names.push_back(name);
  }
  return names;
}

DType Checkpoint::type_of(const TensorRequest& request) const {
  const StoredTensor& tensor = files_.at(request.name);
  const std::string subject = locate(request.name);
  require<CheckpointError>(tensor.holds_floats(), subject,
                           " must be F64, F32, F16 or BF16, but is ", tensor.type_name,
                           reader_ ? "" : ", and no config declares a quantization");

  Shape expected = request.shape;
  if (request.transposed) {
    std::ranges::reverse(expected);
  }
  if (request.place) {
    expected.insert(expected.begin(), request.place->experts);
  }
  require<CheckpointError>(tensor.shape == expected, subject, " has shape ", tensor.shape,
                           ", but config.json implies ", expected);
  return tensor.dtype.value();
}

Tensor Checkpoint::read(const TensorRequest& request) const {
  std::ignore = type_of(request);
  const StoredTensor& stored = files_.at(request.name);
  const Tensor tensor = request.place ? part_of(stored, *request.place).load() : stored.load();
  return request.transposed ? tensor.transposed() : tensor;
}

std::string Checkpoint::locate(const std::string& name) const {
  return files_.locate(name);
}

bool Checkpoint::holds_codes(const std::string& name) const {
  return contains(name) && !files_.at(name).holds_floats();
}

bool Checkpoint::is_stack_of_codes(const std::string& name) const {
  const auto has_mark = [&](std::string_view mark) { return contains(name + stack_suffix(mark)); };
  return holds_codes(name) && files_.at(name).shape.size() == 3 &&
         std::ranges::any_of(reader_->marks(), has_mark);
}

bool Checkpoint::is_quantized(const std::string& module) const {
  if (!reader_) {
    return false;
  }
  const auto is_present = [&](std::string_view mark) {
    return contains(module + std::string(mark));
  };
  return std::ranges::any_of(reader_->marks(), is_present) || holds_codes(module + ".weight") ||
         holds_codes(module);
}

bool Checkpoint::is_declared_quantized(const std::string& module) const {
  return reader_ && reader_->covers(module);
}

std::set<std::string> Checkpoint::quantized_modules() const {
  std::set<std::string> modules;
  if (!reader_) {
    return modules;
  }
  std::vector<std::string_view> endings = reader_->marks();
  endings.emplace_back(".weight");
  for (const auto& [name, tensor] : files_.all()) {
    for (const std::string_view ending : endings) {
      if (name.ends_with(ending)) {
        modules.insert(name.substr(0, name.size() - ending.size()));
      }
    }
    if (is_stack_of_codes(name)) {
      modules.insert(name);
    }
  }
  std::erase_if(modules, [this](const std::string& module) { return !is_quantized(module); });
  return modules;
}

std::optional<std::int64_t> Checkpoint::experts_in(const std::string& module) const {
  std::vector<std::string_view> endings = reader_->marks();
  std::erase_if(endings, [](std::string_view mark) { return mark.starts_with('.'); });
  endings.emplace_back("");
  for (const std::string_view ending : endings) {
    if (const std::string name = concat(module, ending); contains(name)) {
      const Shape& shape = files_.at(name).shape;
      require<CheckpointError>(!shape.empty() && shape.front() > 0, locate(name),
                               " must be a stack of experts, but has shape ", shape);
      return shape.front();
    }
  }
  return std::nullopt;
}

StoredWeight Checkpoint::weight(const WeightRequest& request) const {
  StoredWeight weight =
      is_quantized(request.module) ? quantized_weight(request) : float_weight(request);
  weight.warnings.insert(weight.warnings.end(), warnings_.begin(), warnings_.end());
  return weight;
}

StoredWeight Checkpoint::quantized_weight(const WeightRequest& request) const {
  // Producers disagree on whether such codes are transposed too, and a square shape does not tell.
  if (request.place && request.transposed && holds_codes(request.module)) {
    throw CheckpointError(locate(request.module) +
                          " is quantized, but this family's stacks are read only as floats or as "
                          "mxfp4 blocks");
  }
  ModuleReading module(files_, request);
  reader_->read(module);
  return module.finish();
}

StoredWeight Checkpoint::float_weight(const WeightRequest& request) const {
  const std::string name = request.tensor(".weight");
  for (const std::string_view suffix : {".qweight", ".weight_packed", "_blocks"}) {
    const std::string codes = request.tensor(suffix);
    require<CheckpointError>(contains(name) || !contains(codes), locate(codes),
                             " is quantized, but not in a way that a config declares");
  }
  if (!contains(name) && is_declared_quantized(request.module)) {
    throw CheckpointError(concat(locate(name), " is missing, and so is \"",
                                 request.tensor(reader_->marks().front()), '"'));
  }
  StoredWeight weight = WeightSource::weight(request);
  weight.file = files_.at(name).file;
  if (reader_ && reader_->simulates(request)) {
    weight.warnings.emplace_back(
        "the config quantizes modules that are stored as floats; their weights and activations "
        "stay unquantized");
  }
  return weight;
}

StoredCacheScales Checkpoint::cache_scales(const std::string& attention, std::int64_t heads) const {
  StoredCacheScales stored = read_cache_scales(files_, attention, heads);
  if (!stored.tensors.empty()) {
    stored.codes = cache_codes_named(reader_ ? reader_->summary().kv_cache : "");
  }
  return stored;
}

bool Checkpoint::is_idle_bias(const std::string& name) const {
  return name.ends_with(".bias") && is_all_zero(files_.at(name));
}

}  // namespace narrowgauge
