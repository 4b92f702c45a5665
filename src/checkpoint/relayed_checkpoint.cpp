#include "checkpoint/relayed_checkpoint.h"

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::string_view kWeight = ".weight";

TensorOutline outline_of(const StoredTensor& stored, const std::string& module,
                         std::optional<int> channel_axis) {
  require<CheckpointError>(stored.name.starts_with(module + '.'), locate(stored),
                           " is part of the weight of \"", module,
                           "\", but lies outside that module");
  require<CheckpointError>(stored.dtype.has_value(), locate(stored), " has the unsupported type ",
                           stored.type_name);
  return {.suffix = stored.name.substr(module.size()),
          .type = stored.type_name == "F64" ? "float64" : name_of(stored.dtype.value()),
          .shape = stored.shape,
          .channel_axis = channel_axis};
}

}  // namespace

RelayedCheckpoint::RelayedCheckpoint(const std::filesystem::path& folder)
    : checkpoint_(folder), quantized_(checkpoint_.quantized_modules()) {
  require<CheckpointError>(!quantized_.empty(), folder.native(),
                           ": has no quantized module; `narrowgauge quantize` writes a checkpoint "
                           "that has");
}

std::vector<std::string> RelayedCheckpoint::float_modules() const {
  std::vector<std::string> modules;
  for (const auto& [name, tensor] : checkpoint_.files().all()) {
    if (name.ends_with(kWeight) && tensor.shape.size() == 2) {
      const std::string module = name.substr(0, name.size() - kWeight.size());
      if (!quantized_.contains(module)) {
        modules.push_back(module);
      }
    }
  }
  return modules;
}

ModuleOutline RelayedCheckpoint::outline(const std::string& module, bool weight_only) const {
  if (!quantized_.contains(module)) {
    return float_outline(module, weight_only);
  }
  require<CheckpointError>(!checkpoint_.experts_in(module), "\"", module,
                           "\" is a stack of quantized experts, but another engine can relay only "
                           "a module for each expert");
  ModuleReading reading(checkpoint_.files(), {.module = module, .weight_only = weight_only});
  reader().read(reading);
  const StoredWeight weight = reading.finish();

  ModuleOutline outline = {.name = module,
                           .out_features = weight.spec.n,
                           .in_features = weight.spec.k,
                           .warnings = weight.warnings};
  for (const std::string& name : weight.tensors) {
    const StoredTensor& stored = checkpoint_.files().at(name);
    outline.tensors.push_back(outline_of(stored, module, reading.channel_axis(stored)));
  }
  return outline;
}

ModuleOutline RelayedCheckpoint::float_outline(const std::string& module, bool weight_only) const {
  const StoredTensor& stored = checkpoint_.files().at(concat(module, kWeight));
  require<CheckpointError>(stored.shape.size() == 2, locate(stored),
                           " must be a matrix, but has shape ", stored.shape);
  const StoredWeight weight =
      checkpoint_.weight({.module = module, .shape = stored.shape, .weight_only = weight_only});
  return {.name = module,
          .out_features = weight.spec.n,
          .in_features = weight.spec.k,
          .tensors = {outline_of(stored, module, 0)},
          .warnings = weight.warnings};
}

QuantizedWeight RelayedCheckpoint::read(const std::string& module, const RelayedBytes& tensors,
                                        const WeightShare& share, bool weight_only) const {
  // Some tensors are optional to a reader, which would not miss them.
  for (const TensorOutline& tensor : outline(module, weight_only).tensors) {
    require<CheckpointError>(tensors.contains(tensor.suffix),
                             checkpoint_.locate(module + tensor.suffix), " was not relayed");
  }
  const TensorFiles files = relayed_files(module, tensors);
  if (!quantized_.contains(module)) {
    const StoredTensor& matrix = files.at(concat(module, kWeight));
    StoredWeight weight = checkpoint_.weight({.module = module, .shape = matrix.shape});
    weight.codes = [&matrix] { return matrix.load(); };
    return read_share(weight, share, module);
  }
  ModuleReading reading(files, {.module = module, .weight_only = weight_only});
  reader().read(reading);
  return read_share(reading.finish(), share, module);
}

TensorFiles RelayedCheckpoint::relayed_files(const std::string& module,
                                             const RelayedBytes& tensors) const {
  std::vector<StoredTensor> relayed;
  for (const auto& [suffix, bytes] : tensors) {
    StoredTensor& tensor = relayed.emplace_back(checkpoint_.files().at(module + suffix));
    const Shape expected = {std::ssize(tensor.bytes)};
    require(bytes.device() == Device::cpu() && bytes.dtype() == DType::u8 &&
                bytes.shape() == expected && bytes.strides().front() == 1,
            locate(tensor), " must be relayed as dense uint8 ", expected, " on the host, got ",
            bytes.dtype(), ' ', bytes.shape());
    tensor.bytes = {static_cast<const char*>(bytes.data()), tensor.bytes.size()};
    tensor.file = nullptr;
  }
  return checkpoint_.files().with_only(relayed);
}

}  // namespace narrowgauge
