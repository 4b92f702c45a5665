// An input is a line of config.json, and then a line for each tensor: "NAME TYPE BITS FILL
// EXTENT...". FILL is a hexadecimal word that its bytes repeat. The file that this makes is nearly
// always sound, so that mutations reach the readers.

#include <sstream>
#include <tuple>

#include "checkpoint/checkpoint.h"
#include "core/check.h"
#include "harness.h"

namespace narrowgauge::fuzz {
namespace {

constexpr std::uint64_t kMaxTensorBits = 1 << 16;

std::string file_from(std::string_view lines) {
  std::vector<std::string> entries;
  std::string data;
  while (!lines.empty()) {
    std::istringstream fields{std::string(take_line(lines))};
    std::string name;
    std::string type;
    std::uint64_t bits = 0;
    std::uint64_t fill = 0;
    fields >> name >> type >> bits >> std::hex >> fill >> std::dec;
    const std::uint64_t word_bits = bits > 32 ? 64 : 32;
    Shape shape;
    for (std::int64_t extent = 0; fields >> extent; bits *= extent) {
      shape.push_back(extent);
    }

    const std::size_t begin = data.size();
    for (std::uint64_t bit = 0; bit < std::min(bits, kMaxTensorBits); bit += 8) {
      data += static_cast<char>(fill >> (bit % word_bits));
    }
    entries.push_back(concat('"', name, R"(": {"dtype": ")", type, R"(", "shape": )", shape,
                             R"(, "data_offsets": [)", begin, ", ", data.size(), "]}"));
  }
  return safetensors_file('{' + comma_separated(entries) + '}', data);
}

void run(std::string_view input) {
  static const Folder folder;
  folder.write("config.json", take_line(input));
  folder.write("model.safetensors", file_from(input));
  accept_or_refuse(folder, [] {
    const Checkpoint checkpoint(folder.path());
    for (const std::string& module : checkpoint.quantized_modules()) {
      WeightRequest request = {.module = module};
      if (const std::optional<std::int64_t> experts = checkpoint.experts_in(module)) {
        request.place = StackPlace{.expert = *experts - 1, .experts = *experts};
      }
      const StoredWeight weight = checkpoint.weight(request);
      std::ignore = weight.plain_values(weight.read());
    }
    std::ignore = checkpoint.cache_scales("attention", /*heads=*/2);
  });
}

}  // namespace
}  // namespace narrowgauge::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  narrowgauge::fuzz::run(narrowgauge::fuzz::as_text(data, size));
  return 0;
}
