#include "layers/size_checks.h"

#include <algorithm>

#include "core/check.h"
#include "formats/limits.h"

namespace narrowgauge {

void check_head_count(std::string_view operation, std::string_view kind, std::int64_t count) {
  constexpr std::int64_t kMaxHeads = std::int64_t{1} << 12;
  require(count >= 1 && count <= kMaxHeads, operation, ": there must be 1 to ", kMaxHeads, " ",
          kind, " heads, got ", count);
}

void check_head_sizes(std::string_view operation, const Heads& heads, bool latent) {
  const std::int64_t most = latent ? Heads::kMaxLatentSize : Heads::kMaxSize;
  require(heads.size >= 1 && heads.size <= most, operation, ": the head size must be from 1 to ",
          most, ", got ", heads.size);
  const std::int64_t most_values = std::min(heads.size, Heads::kMaxLatentValues);
  require(heads.value_size() >= 1 && heads.value_size() <= most_values, operation,
          ": the value size must be from 1 to ", most_values, ", got ", heads.value_size());
}

void check_window(std::string_view operation, const Window& window) {
  require(window.keys >= 1 && window.keys <= kMaxExtent, operation,
          ": a window must have 1 to 2^30 keys, got ", window.keys);
  require(window.sink_tokens >= 0 && window.sink_tokens < window.keys, operation,
          ": sink tokens count towards the window, so there must be 0 to ", window.keys - 1,
          ", got ", window.sink_tokens);
}

}  // namespace narrowgauge
