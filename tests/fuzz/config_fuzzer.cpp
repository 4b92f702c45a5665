// Each line of an input is one of a folder's config files. An empty line leaves that file out.

#include <array>
#include <tuple>

#include "checkpoint/checkpoint.h"
#include "checkpoint/lora_config.h"
#include "harness.h"
#include "model/decoder_config.h"

namespace narrowgauge::fuzz {
namespace {

constexpr auto kFiles = std::to_array<std::string_view>({
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "generation_config.json",
    "adapter_config.json",
});

void read_quantization(const Folder& folder) {
  if (const auto reader = declared_reader(folder.path())) {
    std::ignore = reader->summary();
    for (const char* module :
         {"model.layers.0.self_attn.q_proj", "model.layers.12.mlp.down_proj"}) {
      std::ignore = reader->covers(module);
    }
  }
}

void read_adapter(const Folder& folder) {
  const LoraConfig config(Json::read(folder.path() / "adapter_config.json"));
  for (const char* module : {"model.layers.0.self_attn.q_proj", "lm_head"}) {
    std::ignore = config.targets(module);
    std::ignore = config.scale(module);
    std::ignore = config.unties(module);
  }
}

void run(std::string_view input) {
  static const Folder folder;
  for (const std::string_view file : kFiles) {
    folder.write(file, take_line(input));
  }
  accept_or_refuse(folder, [] {
    const Json config = read_config(folder.path());
    accept_or_refuse(folder, [&] { std::ignore = read_decoder_config(config); });
    std::ignore = read_stop_tokens(folder.path(), config);
  });
  accept_or_refuse(folder, [] { read_quantization(folder); });
  accept_or_refuse(folder, [] { read_adapter(folder); });
}

}  // namespace
}  // namespace narrowgauge::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  narrowgauge::fuzz::run(narrowgauge::fuzz::as_text(data, size));
  return 0;
}
