#include "checkpoint/cache_scales.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/stored_values.h"
#include "checkpoint/tensor_files.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

struct Spelling {
  std::string_view keys;
  std::string_view values;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {".k_scale", ".v_scale"},
    {".k_proj.k_scale", ".v_proj.v_scale"},
    {".k_proj.output_scale", ".v_proj.output_scale"},
    {".kv_scale", ".kv_scale"},
});

std::vector<float> read_scales(const StoredTensor& stored, std::int64_t heads) {
  Shape extents = stored.shape;
  std::erase(extents, 1);
  if (!stored.dtype || !is_float(*stored.dtype) || (!extents.empty() && extents != Shape{heads})) {
    throw CheckpointError(concat(locate(stored), " must be one float, or one for each of ", heads,
                                 " heads, but is ", stored.type_name, ' ', stored.shape));
  }
  std::vector<float> scales = load_row(load_finite(stored, {extents.empty() ? 1 : heads}), 0);
  const float least = std::ranges::min(scales);
  require<CheckpointError>(least > 0 && std::isfinite(1 / least), locate(stored),
                           " must be positive and have a finite reciprocal, but holds ", least);
  return scales;
}

}  // namespace

std::optional<DType> cache_codes_named(std::string_view name) {
  if (name.empty() || name == "fp8") {
    return DType::e4m3;
  }
  return name == "int8" ? std::optional(DType::i8) : std::nullopt;
}

StoredCacheScales read_cache_scales(const TensorFiles& files, const std::string& attention,
                                    std::int64_t heads) {
  for (const Spelling& spelling : kSpellings) {
    const std::string keys = concat(attention, spelling.keys);
    const std::string values = concat(attention, spelling.values);
    if (files.contains(keys) || files.contains(values)) {
      return {.scales = {.keys = read_scales(files.at(keys), heads),
                         .values = read_scales(files.at(values), heads)},
              .tensors = {keys, values}};
    }
  }
  return {};
}

bool is_cache_scale(std::string_view name) {
  return std::ranges::any_of(kSpellings, [name](const Spelling& spelling) {
    return name.ends_with(spelling.keys) || name.ends_with(spelling.values);
  });
}

}  // namespace narrowgauge
