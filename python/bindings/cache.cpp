#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bindings.h"
#include "narrowgauge/attention_batch.h"

// Calls that change a cache keep the GIL, so that Python threads cannot tear its tables.
namespace narrowgauge::python {
namespace {

template <class T>
using OptionalArray = std::optional<nb::ndarray<const T, nb::c_contig, nb::device::cpu>>;

template <class T>
std::span<const T> span_of(const OptionalArray<T>& array) {
  return array ? std::span(array->data(), array->size()) : std::span<const T>();
}

/// An `AttentionBatch::Sequence` that keeps its arrays alive.
struct BatchSequence {
  std::int64_t index = 0;
  std::int64_t tokens = 0;
  std::int64_t planned_length = 0;
  std::int64_t prefix_length = 0;
  std::int64_t cached = 0;
  OptionalArray<std::int32_t> positions;
  OptionalArray<std::uint8_t> key_mask;
  OptionalArray<std::uint8_t> mask;
  OptionalArray<std::uint32_t> packed_mask;
  OptionalArray<std::int32_t> parents;
  OptionalArray<std::uint8_t> vision;
  OptionalArray<std::int32_t> pages;

  [[nodiscard]] AttentionBatch::Sequence view() const {
    const AttentionBatch::PageList list = {.cached = cached, .pages = span_of(pages)};
    return {.index = index,
            .tokens = tokens,
            .planned_length = planned_length,
            .positions = span_of(positions),
            .prefix_length = prefix_length,
            .key_mask = span_of(key_mask),
            .mask = span_of(mask),
            .packed_mask = span_of(packed_mask),
            .parents = span_of(parents),
            .vision = span_of(vision),
            .page_list = pages ? std::optional(list) : std::nullopt};
  }
};

using Sequences = std::vector<BatchSequence>;

AttentionBatch::Sequences views_of(const Sequences& sequences) {
  AttentionBatch::Sequences views;
  views.reserve(sequences.size());
  for (const BatchSequence& sequence : sequences) {
    views.push_back(sequence.view());
  }
  return views;
}

AttentionBatch appending(Context& context, KvCache& cache, const Sequences& sequences,
                         const AttentionBatchOptions& options) {
  return AttentionBatch::appending(context, cache, views_of(sequences), options);
}

AttentionBatch reading(Context& context, const KvCache& cache, const Sequences& sequences,
                       const AttentionBatchOptions& options) {
  return AttentionBatch::reading(context, cache, views_of(sequences), options);
}

AttentionBatch uncached(Context& context, const Sequences& sequences,
                        const AttentionBatchOptions& options) {
  return AttentionBatch::uncached(context, views_of(sequences), options);
}

void keep_path(KvCache& cache, Context& context, std::int64_t sequence, std::int64_t length,
               const std::vector<std::int32_t>& path) {
  cache.keep_path(context, sequence, length, path);
}

void reorder(KvCache& cache, const std::vector<std::int64_t>& parents) {
  cache.reorder(parents);
}

void bind_kv_cache(nb::module_& module) {
  nb::class_<CacheLayer>(module, "CacheLayer")
      .def(nb::init<>())
      .def_rw("key_value_heads", &CacheLayer::key_value_heads)
      .def_rw("key_size", &CacheLayer::key_size)
      .def_rw("value_size", &CacheLayer::value_size)
      .def_rw("latent", &CacheLayer::latent)
      .def_rw("codes", &CacheLayer::codes)
      .def_rw("key_scales", &CacheLayer::key_scales)
      .def_rw("value_scales", &CacheLayer::value_scales)
      .def_rw("window", &CacheLayer::window)
      .def_rw("sink_tokens", &CacheLayer::sink_tokens);

  nb::class_<CacheOptions>(module, "CacheOptions")
      .def(nb::init<>())
      .def_rw("tokens", &CacheOptions::tokens)
      .def_rw("sequences", &CacheOptions::sequences)
      .def_rw("page_tokens", &CacheOptions::page_tokens)
      .def_rw("contiguous", &CacheOptions::contiguous)
      .def_rw("batch_tokens", &CacheOptions::batch_tokens)
      .def_rw("rewind_tokens", &CacheOptions::rewind_tokens);

  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<Device, DType, std::vector<CacheLayer>, const CacheOptions&>(), WithoutGil())
      .def_prop_ro("device", &KvCache::device)
      .def_prop_ro("dtype", &KvCache::dtype)
      .def_prop_ro("layers", &KvCache::layers, nb::rv_policy::copy)
      .def_prop_ro("sequences", &KvCache::sequences)
      .def_prop_ro("bytes", &KvCache::bytes)
      .def("pages", &KvCache::pages)
      .def("length", &KvCache::length)
      .def("truncate", &KvCache::truncate)
      .def("keep_path", keep_path)
      .def("fork", &KvCache::fork)
      .def("reorder", reorder);
}

void bind_batch(nb::module_& module) {
  nb::class_<BatchSequence>(module, "BatchSequence")
      .def(nb::init<>())
      .def_rw("index", &BatchSequence::index)
      .def_rw("tokens", &BatchSequence::tokens)
      .def_rw("planned_length", &BatchSequence::planned_length)
      .def_rw("prefix_length", &BatchSequence::prefix_length)
      .def_rw("cached", &BatchSequence::cached)
      .def_rw("positions", &BatchSequence::positions)
      .def_rw("key_mask", &BatchSequence::key_mask)
      .def_rw("mask", &BatchSequence::mask)
      .def_rw("packed_mask", &BatchSequence::packed_mask)
      .def_rw("parents", &BatchSequence::parents)
      .def_rw("vision", &BatchSequence::vision)
      .def_rw("pages", &BatchSequence::pages);

  nb::class_<AttentionBatchOptions>(module, "AttentionBatchOptions")
      .def(nb::init<std::optional<std::int64_t>, std::shared_ptr<Collectives>>(),
           nb::arg("padded_tokens").none(), nb::arg("context_ranks").none());

  nb::class_<AttentionBatch>(module, "AttentionBatch")
      .def_static("appending", appending)
      .def_static("reading", reading)
      .def_static("uncached", uncached)
      .def_prop_ro("device", &AttentionBatch::device)
      .def_prop_ro("sequences", &AttentionBatch::sequences)
      .def_prop_ro("tokens", &AttentionBatch::tokens)
      .def_prop_ro("rows", &AttentionBatch::rows)
      .def_prop_ro("first_row", &AttentionBatch::first_row);
}

}  // namespace

void bind_cache(nb::module_& module) {
  bind_kv_cache(module);
  bind_batch(module);
}

}  // namespace narrowgauge::python
