// Finding out which producer wrote a folder.

#include <algorithm>
#include <array>

#include "checkpoint/readers/producers.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

struct Producer {
  std::string_view method;
  std::unique_ptr<const Reader> (*reader)(const Declaration&);
  /// A setting that only it has, for files from before there was a `quant_method`.
  std::string_view telltale = {};
};

constexpr auto kProducers = std::to_array<Producer>({
    {"awq", awq_reader, "w_bit"},
    {"gptq", gptq_reader, "desc_act"},
    {"modelopt", modelopt_reader, "quant_algo"},
    {"compressed-tensors", compressed_tensors_reader, "config_groups"},
    {"fp8", fp8_reader},
    {"fbgemm_fp8", fbgemm_fp8_reader},
    {"mxfp4", mxfp4_reader},
});

/// A file beside config.json, and its producer unless it names another.
struct SideFile {
  std::string_view name;
  std::string_view method;
};

constexpr auto kSideFiles = std::to_array<SideFile>({
    {"hf_quant_config.json", "modelopt"},
    {"quantize_config.json", "gptq"},
    {"quant_config.json", "awq"},
});

std::unique_ptr<const Reader> reader_for(const Declaration& declaration,
                                         std::optional<std::string_view> likely_method) {
  for (const Producer& producer : kProducers) {
    if (!producer.telltale.empty() && declaration.settings[producer.telltale].present()) {
      likely_method = producer.method;
      break;
    }
  }
  const Json named = declaration.settings["quant_method"];
  std::string method = lower_case(named.text(likely_method));
  if (method.starts_with("modelopt_")) {
    method = "modelopt";
  }
  const auto* producer = std::ranges::find(kProducers, method, &Producer::method);
  if (producer == kProducers.end()) {
    named.reject(concat("be one of ", names_in(kProducers, &Producer::method)));
  }
  return producer->reader(declaration);
}

}  // namespace

std::unique_ptr<const Reader> declared_reader(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json config = is_listed(path) ? Json::read(path) : Json::parse("{}", path);
  for (const std::string_view key : {"quantization_config", "compression_config"}) {
    for (const Json& settings : {config[key], config["text_config"][key]}) {
      if (!is_empty(settings)) {
        return reader_for({.settings = settings, .config = config, .folder = folder}, {});
      }
    }
  }
  for (const SideFile& file : kSideFiles) {
    if (is_listed(folder / file.name)) {
      const Json settings = Json::read(folder / file.name);
      return reader_for({.settings = settings, .config = config, .folder = folder}, file.method);
    }
  }
  const Json foreign = config["quantization"];
  foreign.expect(!foreign.present(), "be absent, as MLX's and TensorRT-LLM's files are not read");
  return nullptr;
}

std::unique_ptr<const Reader> undeclared_reader(const TensorFiles& files) {
  std::unique_ptr<const Reader> reader = qserve_reader();
  for (const std::string_view mark : reader->marks()) {
    const auto has_mark = [mark](const auto& entry) { return entry.first.ends_with(mark); };
    if (std::ranges::any_of(files.all(), has_mark)) {
      return reader;
    }
  }
  return nullptr;
}

}  // namespace narrowgauge
