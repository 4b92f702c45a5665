#include <string>
#include <utility>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/context_impl.h"
#include "layers/kv_cache_impl.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMaxBytes = std::int64_t{1} << 50;

std::vector<CacheLayer> validated(std::vector<CacheLayer> layers) {
  require(!layers.empty(), "cache: it needs at least one layer");
  for (std::size_t index = 0; index < layers.size(); ++index) {
    validate(concat("cache: layer ", index), layers[index]);
  }
  return layers;
}

void check_path(std::span<const std::int32_t> path, std::int64_t candidates) {
  std::int64_t least = 0;
  for (const std::int32_t token : path) {
    require(token >= least && token < candidates, "keep_path: the path must ascend within the ",
            candidates, " tokens after the kept length, but has ", token, " where at least ", least,
            " is due");
    least = token + 1;
  }
}

}  // namespace

KvCache::Impl::Impl(Device device, DType dtype, std::vector<CacheLayer> layers,
                    const CacheOptions& options)
    : device_(device),
      dtype_(dtype),
      layers_(validated(std::move(layers))),
      ledger_(layers_, options) {
  require(is_float(dtype), "cache: dtype must be float32, float16 or bfloat16, but is ", dtype);
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const LayerLayout layout(
        layers_[layer], dtype,
        {.count = pool_of(layer).pages(), .tokens = ledger_.options().page_tokens});
    regions_.push_back({.layout = layout, .offset = bytes_});
    bytes_ += layout.bytes();
    require(bytes_ <= kMaxBytes, "cache: it would take more than ", kMaxBytes, " bytes");
  }
  memory_ = runtime_of(device).allocate(bytes_);
  upload_scales();
}

void KvCache::Impl::check_layer(std::string_view operation, std::int64_t layer) const {
  require(layer >= 0 && layer < std::ssize(layers_), operation,
          ": a layer's number in the cache must be from 0 to ", layers_.size() - 1, ", but is ",
          layer);
}

void KvCache::Impl::check_context(std::string_view operation, const Context& context) const {
  require(context.device() == device_, operation, ": the cache is on ", device_,
          ", but the context is on ", context.device());
}

const CacheFormat& KvCache::Impl::format(std::int64_t layer) const {
  return regions_[layer].layout.format();
}

CachePages KvCache::Impl::pages(std::int64_t layer) const {
  return regions_[layer].layout.pages_at(memory_of(layer));
}

void KvCache::Impl::grow(Context& context, std::span<const CacheLedger::Growth> growths) {
  copy_pages(context, ledger_.grow(growths));
}

void KvCache::Impl::keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                              std::span<const std::int32_t> path) {
  check_context("keep_path", context);
  ledger_.check_cut("keep_path", sequence, length);
  check_path(path, ledger_.length(sequence) - length);

  const std::int64_t count = std::ssize(path);
  std::int64_t in_place = 0;
  while (in_place < count && path[in_place] == in_place) {
    ++in_place;
  }
  if (in_place < count) {
    copy_pages(context, ledger_.rewrite({sequence, length + in_place, length + count}));
  }
  for (std::int64_t place = in_place; place < count; ++place) {
    copy_token(context, sequence, length + path[place], length + place);
  }
  ledger_.cut(sequence, length + count);
}

std::byte* KvCache::Impl::memory_of(std::int64_t layer) const {
  return static_cast<std::byte*>(memory_.get()) + regions_[layer].offset;
}

const PagePool& KvCache::Impl::pool_of(std::int64_t layer) const {
  return ledger_.pools()[ledger_.pool_of(layer)];
}

void KvCache::Impl::upload_scales() const {
  Runtime& runtime = runtime_of(device_);
  bool has_uploaded = false;
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const auto upload = [&](std::vector<float> scales, float* destination) {
      if (!scales.empty()) {
        scales.resize(layers_[layer].key_value_heads, scales.front());
        runtime.copy(std::as_bytes(std::span(scales)), reinterpret_cast<std::byte*>(destination),
                     nullptr);
        has_uploaded = true;
      }
    };
    upload(layers_[layer].key_scales, pages(layer).key_scales);
    upload(layers_[layer].value_scales, pages(layer).value_scales);
  }
  if (has_uploaded) {
    runtime.synchronize(nullptr);
  }
}

void KvCache::Impl::copy_slots(Context& context, std::int64_t layer, const SlotCopy& copy) const {
  for (const LayerLayout::Plane& plane : regions_[layer].layout.planes()) {
    if (plane.slot_bytes > 0) {
      const Matrix slots = {memory_of(layer) + plane.offset, plane.slot_bytes};
      const std::span source(slots.row(copy.source), copy.count * plane.slot_bytes);
      context.impl().runtime().copy(source, slots.row(copy.destination), context.impl().stream());
    }
  }
}

void KvCache::Impl::copy_pages(Context& context, const CacheLedger::Copies& copies) const {
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const std::int64_t slots = layers_[layer].key_value_heads * ledger_.options().page_tokens;
    for (const PagePool::Copy& copy : copies[ledger_.pool_of(layer)]) {
      copy_slots(context, layer, {copy.source * slots, copy.destination * slots, slots});
    }
  }
}

void KvCache::Impl::copy_token(Context& context, std::int64_t sequence, std::int64_t source,
                               std::int64_t destination) const {
  const std::int64_t page_tokens = ledger_.options().page_tokens;
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const std::int64_t heads = layers_[layer].key_value_heads;
    for (std::int64_t head = 0; head < heads; ++head) {
      const auto slot_of = [&](std::int64_t token) {
        const std::int64_t page = pool_of(layer).page_of(sequence, token);
        return (page * heads + head) * page_tokens + token % page_tokens;
      };
      copy_slots(context, layer, {slot_of(source), slot_of(destination)});
    }
  }
}

KvCache::KvCache(Device device, DType dtype, std::vector<CacheLayer> layers,
                 const CacheOptions& options)
    : impl_(std::make_shared<Impl>(device, dtype, std::move(layers), options)) {}

KvCache::KvCache(KvCache&&) noexcept = default;
KvCache& KvCache::operator=(KvCache&&) noexcept = default;
KvCache::~KvCache() = default;

Device KvCache::device() const {
  return impl_->device();
}

DType KvCache::dtype() const {
  return impl_->dtype();
}

const std::vector<CacheLayer>& KvCache::layers() const {
  return impl_->layers();
}

std::int64_t KvCache::sequences() const {
  return impl_->ledger().sequences();
}

std::int64_t KvCache::bytes() const {
  return impl_->bytes();
}

std::int64_t KvCache::pages(std::int64_t layer) const {
  impl_->check_layer("pages", layer);
  return impl_->ledger().pools()[impl_->ledger().pool_of(layer)].pages();
}

std::int64_t KvCache::length(std::int64_t sequence) const {
  return impl_->ledger().length(sequence);
}

void KvCache::truncate(std::int64_t sequence, std::int64_t length) {
  impl_->ledger().check_cut("truncate", sequence, length);
  impl_->ledger().cut(sequence, length);
}

void KvCache::keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                        std::span<const std::int32_t> path) {
  impl_->keep_path(context, sequence, length, path);
}

void KvCache::fork(std::int64_t source, std::int64_t destination) {
  impl_->ledger().fork(source, destination);
}

void KvCache::reorder(std::span<const std::int64_t> parents) {
  impl_->ledger().reorder(parents);
}

}  // namespace narrowgauge
