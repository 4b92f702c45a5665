#include <gtest/gtest.h>

#include <cmath>

#include "ops/cache_formats.h"
#include "ops/paged_batch.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

// `CacheAppend` and `Attend` together, step after step over one cache.
namespace narrowgauge::test {
namespace {

constexpr DType kType = DType::f16;
constexpr std::int32_t kLength = 150;

/// The new tokens of each sequence, in each step.
using Schedule = std::vector<std::vector<std::int32_t>>;

struct Layer {
  Heads heads;
  CacheFormat cache;
  Mask mask = {};
};

constexpr std::array kLayers = {
    Layer{{4, 2, 64}, {.page_tokens = 16}},
    Layer{{2, 1, 128}, kCodedFormats[1], {.window = 70, .sink_tokens = 3}},
    Layer{{4, 1, 96, 64}, as_latent(kCodedFormats[3])},
};

std::vector<Sequence> whole_sequences(const Schedule& schedule) {
  std::vector<Sequence> sequences(schedule[0].size(), {.cached = 0, .added = 0});
  for (const std::vector<std::int32_t>& step : schedule) {
    for (std::size_t sequence = 0; sequence < step.size(); ++sequence) {
      sequences[sequence].added += step[sequence];
    }
  }
  return sequences;
}

/// Runs a schedule. The last sequence always has the same text.
class Conversation {
 public:
  Conversation(Device device, const Layer& layer, const Schedule& schedule, const Paging& paging)
      : rig_(device),
        layer_(layer),
        heads_(layer.heads),
        pages_(whole_sequences(schedule), heads_, layer.cache.page_tokens, {}, paging),
        page_tables_(pages_.place(rig_)),
        sequences_(schedule[0].size(), {.cached = 0, .added = 0}) {
    const DType element = layer.cache.element(kType);
    const CachePages pools = {
        .keys = allocate_pool(element, heads_.size),
        .values = allocate_pool(element, heads_.value_size()),
        .key_scales = reinterpret_cast<float*>(allocate_pool(DType::f32, 1)),
        .value_scales = reinterpret_cast<float*>(allocate_pool(DType::f32, 1))};
    cache_ = pages_.address(pools, layer.cache, kType);
    for (std::uint64_t seed = sequences_.size(); seed > 0; --seed) {
      texts_.emplace_back(seed);
    }
    for (const std::vector<std::int32_t>& step : schedule) {
      run_step(step);
    }
  }

  /// Of the last sequence.
  [[nodiscard]] Tensor output() const {
    return tensor_of(kType, {kLength, heads_.query * heads_.value_size()}, output_);
  }

 private:
  [[nodiscard]] std::byte* allocate_pool(DType type, std::int64_t size) {
    return pools_.emplace_back(rig_.output(type, {pages_.slots(), size})).matrix.data;
  }

  void run_step(const std::vector<std::int32_t>& added) {
    const std::int64_t columns = (heads_.query + 2 * heads_.key_value) * heads_.size;
    std::vector<float> rows;
    for (std::size_t index = 0; index < added.size(); ++index) {
      Sequence& sequence = sequences_[index];
      sequence = {.cached = sequence.cached + sequence.added, .added = added[index]};
      std::generate_n(std::back_inserter(rows), sequence.added * columns,
                      [&] { return texts_[index].bell(); });
    }
    BatchTables batch = PagedBatch(sequences_, heads_, layer_.cache.page_tokens).place(rig_);
    batch.page_table = page_tables_.page_table;
    batch.table_stride = page_tables_.table_stride;

    const Placed qkv = rig_.output(tensor_of(kType, {std::ssize(rows) / columns, columns}, rows));
    append(qkv, batch);
    const std::vector<float> output = values_of(attend(qkv.matrix, batch));
    const std::int64_t own = added.back() * heads_.query * heads_.value_size();
    output_.insert(output_.end(), output.end() - own, output.end());
  }

  void append(const Placed& qkv, const BatchTables& batch) {
    const auto from_head = [&](std::int64_t head) {
      return Matrix{qkv.matrix.data + bytes_of(kType, head * heads_.size), qkv.matrix.row_bytes};
    };
    rig_.run<CacheAppend>({.tokens = qkv.shape[0],
                           .heads = heads_,
                           .dtype = kType,
                           .cache = layer_.cache,
                           .rotation = {.width = 8, .first_channel = heads_.size - 8}},
                          {.queries = qkv.matrix,
                           .keys = from_head(heads_.query),
                           .values = from_head(heads_.query + heads_.key_value),
                           .prepared_queries = qkv.matrix,
                           .rotation = {rig_.input(std::vector{1.0F, 0.3F, 0.1F, 0.03F})},
                           .batch = batch,
                           .cache = cache_});
  }

  [[nodiscard]] Tensor attend(const Matrix& queries, const BatchTables& batch) {
    const BatchShape shape = shape_of(sequences_);
    const Placed output = rig_.output(kType, {shape.tokens, heads_.query * heads_.value_size()});
    // Sharp enough for single keys to matter.
    const Score score = {.scale = 3 / std::sqrt(static_cast<float>(heads_.size))};
    rig_.run<Attend>(
        {.batch = shape,
         .heads = heads_,
         .dtype = kType,
         .cache = layer_.cache,
         .score = score,
         .mask = layer_.mask},
        {.queries = queries, .batch = batch, .cache = cache_, .output = output.matrix});
    return Rig::read(output);
  }

  Rig rig_;
  Layer layer_;
  Heads heads_;
  PagedBatch pages_;
  BatchTables page_tables_;
  std::vector<Placed> pools_;
  CachePages cache_;
  std::vector<Random> texts_;
  /// As in the latest step.
  std::vector<Sequence> sequences_;
  std::vector<float> output_;
};

/// Either run rounds its weights and its result, and no value is beyond the limit.
double twice_the_rounding(const Element& element) {
  return 2 * (unit_roundoff(kType) * Random::kBellLimit + rounding_error(kType, element.value));
}

class AttentionSteps : public DeviceTest {
 protected:
  [[nodiscard]] static Tensor output_of(const Layer& layer, const Schedule& schedule,
                                        const Paging& paging = {}) {
    Tensor output = Conversation(GetParam(), layer, schedule, paging).output();
    EXPECT_TRUE(std::ranges::all_of(values_of(output), [](float x) { return std::isfinite(x); }));
    return output;
  }
};

TEST_P(AttentionSteps, ChunksChangeNothingButRounding) {
  for (const Layer& layer : kLayers) {
    EXPECT_TRUE(all_near(output_of(layer, {{63}, {1}, {1}, {3}, {81}, {1}}),
                         output_of(layer, {{kLength}}), twice_the_rounding))
        << format_label(layer.cache);
  }
}

TEST_P(AttentionSteps, NeighboursChangeNothingButRounding) {
  for (const Layer& layer : kLayers) {
    EXPECT_TRUE(all_near(output_of(layer, {{5, 70, kLength - 1}, {2, 0, 0}, {1, 1, 1}}),
                         output_of(layer, {{kLength - 1}, {1}}), twice_the_rounding))
        << format_label(layer.cache);
  }
}

TEST_P(AttentionSteps, TheOrderOfPagesChangesNothing) {
  const Schedule schedule = {{20, kLength - 1}, {1, 1}};
  for (const Layer& layer : kLayers) {
    EXPECT_TRUE(
        all_equal(output_of(layer, schedule, {.seed = 1, .far = true}), output_of(layer, schedule)))
        << format_label(layer.cache);
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(AttentionSteps);

}  // namespace
}  // namespace narrowgauge::test
