#include <array>
#include <vector>

#include "core/check.h"
#include "layers/context_impl.h"

namespace narrowgauge {

Hardware Hardware::of(Device device) {
  return runtime_of(device).hardware();
}

Hardware Hardware::named(std::string_view name) {
  struct Card {
    std::string_view key;
    std::string_view name;
    int processors;
    int compute_capability;
    int shared_kibibytes;
  };
  constexpr auto kCards = std::to_array<Card>({
      {"h100", "NVIDIA H100 80GB HBM3", 132, 90, 227},
      {"a100", "NVIDIA A100-SXM4-80GB", 108, 80, 163},
      {"l40s", "NVIDIA L40S", 142, 89, 99},
      {"rtx5090", "NVIDIA GeForce RTX 5090", 170, 120, 99},
  });

  std::vector<std::string_view> keys;
  for (const Card& card : kCards) {
    if (card.key == name) {
      return {.kind = Device::Kind::cuda,
              .name = std::string(card.name),
              .processors = card.processors,
              .compute_capability = card.compute_capability,
              .shared_memory_bytes = card.shared_kibibytes * 1024};
    }
    keys.push_back(card.key);
  }
  throw InvalidArgument(
      concat("unknown hardware '", name, "'; choose from ", comma_separated(keys)));
}

}  // namespace narrowgauge
