#include <algorithm>
#include <iterator>
#include <utility>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/dispatch.h"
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

/// Ahead of time, because the ledger has changed by the time that moves are made.
void load_move_kernel(Runtime& runtime) {
  Preparation preparation(runtime.hardware());
  preparation.add<CacheMove>({.strips = 1, .moves = 1});
  runtime.load(std::vector(preparation.programs().begin(), preparation.programs().end()));
}

}  // namespace

KvCache::Impl::Impl(Device device, DType dtype, std::vector<CacheLayer> layers,
                    const CacheOptions& options)
    : device_(device),
      dtype_(dtype),
      layers_(validated(std::move(layers))),
      ledger_(layers_, options),
      store_log_(ledger_.sequences(), std::ssize(layers_)) {
  require(is_float(dtype), "cache: dtype must be float32, float16 or bfloat16, but is ", dtype);
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const LayerLayout layout(
        layers_[layer], dtype,
        {.count = pool_of(layer).pages(), .tokens = ledger_.options().page_tokens});
    regions_.push_back({.layout = layout, .offset = bytes_});
    bytes_ += layout.bytes();
    require(bytes_ <= kMaxBytes, "cache: it would take more than ", kMaxBytes, " bytes");
  }
  load_move_kernel(runtime_of(device));
  memory_ = runtime_of(device).allocate(bytes_);
  upload_scales();
  for (std::int64_t pool = 0; pool < std::ssize(ledger_.pools()); ++pool) {
    strips_.push_back(upload_strips(pool));
  }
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
  move(context, ledger_.grow(growths));
}

void KvCache::Impl::keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                              std::span<const std::int32_t> path) {
  check_context("keep_path", context);
  move(context, ledger_.keep_path(sequence, length, path));
  store_log_.keep_path(sequence, length, path);
}

std::byte* KvCache::Impl::memory_of(std::int64_t layer) const {
  return static_cast<std::byte*>(memory_.get()) + regions_[layer].offset;
}

const PagePool& KvCache::Impl::pool_of(std::int64_t layer) const {
  return ledger_.pools()[ledger_.pool_of(layer)];
}

void KvCache::Impl::upload_scales() const {
  Runtime& runtime = runtime_of(device_);
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const auto upload = [&](std::vector<float> scales, float* destination) {
      if (!scales.empty()) {
        scales.resize(layers_[layer].key_value_heads, scales.front());
        runtime.copy(std::as_bytes(std::span(scales)), reinterpret_cast<std::byte*>(destination),
                     nullptr);
      }
    };
    upload(layers_[layer].key_scales, pages(layer).key_scales);
    upload(layers_[layer].value_scales, pages(layer).value_scales);
  }
  runtime.synchronize(nullptr);
}

Tensor KvCache::Impl::upload_strips(std::int64_t pool) const {
  std::vector<CacheMove::Strip> strips;
  for (std::int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    if (ledger_.pool_of(layer) == pool) {
      std::ranges::copy(regions_[layer].layout.strips_at(memory_of(layer)),
                        std::back_inserter(strips));
    }
  }
  const Shape shape = {std::ssize(strips), sizeof(CacheMove::Strip)};
  return upload(Tensor::view(strips.data(), DType::u8, shape), device_);
}

void KvCache::Impl::move(Context& context, const CacheLedger::Moves& moves) const {
  for (std::size_t pool = 0; pool < moves.size(); ++pool) {
    if (!moves[pool].empty()) {
      run<CacheMove>(context, {.strips = rows_of(strips_[pool]), .moves = std::ssize(moves[pool])},
                     {.strips = static_cast<const CacheMove::Strip*>(strips_[pool].data()),
                      .moves = moves[pool].data()});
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
  return impl_->pool_of(layer).pages();
}

std::int64_t KvCache::length(std::int64_t sequence) const {
  return impl_->ledger().length(sequence);
}

void KvCache::truncate(std::int64_t sequence, std::int64_t length) {
  impl_->ledger().truncate(sequence, length);
  impl_->store_log().truncate(sequence, length);
}

void KvCache::keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                        std::span<const std::int32_t> path) {
  impl_->keep_path(context, sequence, length, path);
}

void KvCache::fork(std::int64_t source, std::int64_t destination) {
  impl_->ledger().fork(source, destination);
  impl_->store_log().fork(source, destination);
}

void KvCache::reorder(std::span<const std::int64_t> parents) {
  impl_->ledger().reorder(parents);
  impl_->store_log().reorder(parents);
}

}  // namespace narrowgauge
