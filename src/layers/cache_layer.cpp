#include "layers/cache_layer.h"

#include <cmath>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/size_checks.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kPlaneAlignment = 256;

std::int64_t value_size(const CacheLayer& layer) {
  return layer.value_size.value_or(layer.key_size);
}

void validate_sizes(std::string_view operation, const CacheLayer& layer) {
  check_head_count(operation, "key/value", layer.key_value_heads);
  check_head_sizes(operation, {.size = layer.key_size, .narrow_values = layer.value_size},
                   layer.latent);
  require(layer.window || layer.sink_tokens == 0, operation,
          ": sink tokens need a window, but there are ", layer.sink_tokens, " without one");
  if (layer.window) {
    check_window(operation, {.keys = *layer.window, .sink_tokens = layer.sink_tokens});
  }
}

void validate_scales(std::string_view operation, const CacheLayer& layer) {
  require(!layer.codes || layer.codes == DType::i8 || layer.codes == DType::e4m3, operation,
          ": codes must be ", DType::i8, " or ", DType::e4m3, ", but are ",
          layer.codes.value_or(DType::i8));
  require(layer.codes || layer.key_scales.empty(), operation,
          ": scales need codes to multiply, but the layer has none");
  require(layer.value_scales.empty() == (layer.latent || layer.key_scales.empty()), operation,
          layer.latent ? ": a latent layer's values take the keys' scales"
                       : ": keys and values must both have scales, or neither",
          ", but there are ", layer.key_scales.size(), " key_scales and ",
          layer.value_scales.size(), " value_scales");

  for (const std::vector<float>* scales : {&layer.key_scales, &layer.value_scales}) {
    require(scales->size() <= 1 || std::ssize(*scales) == layer.key_value_heads, operation,
            ": there must be one scale, or one for each of ", layer.key_value_heads,
            " heads, but there are ", scales->size());
    for (const float scale : *scales) {
      // Codes are made with the reciprocal.
      require(scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale), operation,
              ": a scale and its reciprocal must be finite and positive, but it is ", scale);
    }
  }
}

std::string sizes_of(const CacheLayer& layer) {
  return concat(layer.key_value_heads, layer.latent ? " latent" : "", " heads with keys of ",
                layer.key_size, " and values of ", value_size(layer));
}

std::string window_of(const CacheLayer& layer) {
  if (!layer.window) {
    return "all keys";
  }
  return concat("a window of ", *layer.window, " with ", layer.sink_tokens, " sink tokens");
}

bool keeps_window(const CacheLayer& held, const CacheLayer& needed) {
  if (!held.window || !needed.window) {
    return !held.window;
  }
  return held.sink_tokens >= needed.sink_tokens &&
         *held.window - held.sink_tokens >= *needed.window - needed.sink_tokens;
}

}  // namespace

void validate(std::string_view operation, const CacheLayer& layer) {
  validate_sizes(operation, layer);
  validate_scales(operation, layer);
}

void check_suits(std::string_view operation, const CacheLayer& held, const CacheLayer& needed) {
  if (held.key_value_heads != needed.key_value_heads || held.key_size != needed.key_size ||
      value_size(held) != value_size(needed) || held.latent != needed.latent) {
    throw InvalidArgument(concat(operation, ": the layer needs a cache of ", sizes_of(needed),
                                 ", but got one of ", sizes_of(held)));
  }
  if (!keeps_window(held, needed)) {
    throw InvalidArgument(concat(operation, ": the layer sees ", window_of(needed),
                                 ", but the cache keeps only ", window_of(held)));
  }
}

LayerLayout::LayerLayout(const CacheLayer& layer, DType dtype, Pages pages)
    : heads_(layer.key_value_heads),
      format_{.page_tokens = pages.tokens,
              .codes = layer.codes,
              .token_scales = layer.codes && layer.key_scales.empty(),
              .latent = layer.latent} {
  const auto add = [&](std::int64_t slot_bytes, std::int64_t head_bytes) {
    const Plane plane = {.offset = bytes_, .slot_bytes = slot_bytes};
    const std::int64_t bytes = pages.count * pages.tokens * slot_bytes + head_bytes;
    bytes_ += round_up(heads_ * bytes, kPlaneAlignment);
    return plane;
  };
  const auto add_scales = [&] {
    const std::int64_t scale_bytes = layer.codes ? bytes_of(DType::f32, 1) : 0;
    return format_.token_scales ? add(scale_bytes, 0) : add(0, scale_bytes);
  };

  keys_ = add(bytes_of(format_.element(dtype), layer.key_size), 0);
  key_scales_ = add_scales();
  if (layer.latent) {
    values_.offset = keys_.offset;
    value_scales_.offset = key_scales_.offset;
  } else {
    values_ = add(bytes_of(format_.element(dtype), value_size(layer)), 0);
    value_scales_ = add_scales();
  }
}

std::int64_t LayerLayout::token_bytes() const {
  std::int64_t bytes = 0;
  for (const Plane& plane : planes()) {
    bytes += heads_ * plane.slot_bytes;
  }
  return bytes;
}

std::vector<CacheMove::Strip> LayerLayout::strips_at(std::byte* memory) const {
  std::vector<CacheMove::Strip> strips;
  for (const Plane& plane : planes()) {
    const std::int64_t head_bytes = format_.page_tokens * plane.slot_bytes;
    for (std::int64_t head = 0; head < heads_ && head_bytes > 0; ++head) {
      strips.push_back({.data = memory + plane.offset + head * head_bytes,
                        .page_bytes = heads_ * head_bytes,
                        .slot_bytes = plane.slot_bytes});
    }
  }
  return strips;
}

CachePages LayerLayout::pages_at(std::byte* memory) const {
  const auto scales_in = [&](const Plane& plane) {
    return format_.codes ? reinterpret_cast<float*>(memory + plane.offset) : nullptr;
  };
  return {.keys = memory + keys_.offset,
          .values = memory + values_.offset,
          .key_scales = scales_in(key_scales_),
          .value_scales = scales_in(value_scales_)};
}

}  // namespace narrowgauge
