#include <algorithm>
#include <utility>

#include "core/check.h"
#include "model/chunk.h"
#include "model/model_impl.h"

namespace narrowgauge {
namespace {

/// The most tokens that go through the layers together: enough to keep the device's products busy,
/// and few enough to bound scratch.
std::int64_t chunk_tokens(Device device) {
  return device.is_host() ? 512 : 4096;
}

std::int64_t hidden_row_bytes(const Model::Impl& model) {
  return aligned_row_bytes(model.description.dtype, model.description.hidden_size);
}

/// The model's scratch holds a chunk's hidden states, and then its tables.
std::int64_t scratch_bytes(const Model::Impl& model, const BatchShape& shape) {
  return shape.tokens * hidden_row_bytes(model) + PackedChunk::max_bytes(shape);
}

Embedding::Problem embedding_problem(const Model::Impl& model, std::int64_t tokens) {
  return {
      .tokens = tokens,
      .columns = model.description.hidden_size,
      .table = model.embedding.tokens.dtype(),
      .output = model.description.dtype,
  };
}

CallShape head_call(const Model::Impl& model, Rows rows) {
  return {.rows = rows, .input = model.description.dtype, .output = DType::f32};
}

void check_companions(std::string_view operation, const Model::Impl& model, const Context& context,
                      const KvCache& cache) {
  check_context(operation, model.description, context);
  require(cache.impl().layout() == model.cache_layout, operation,
          ": the cache was made by a model of another shape, type or device");
}

/// Returns the rows of logits that the batch yields.
std::int64_t check_batch(const ModelDescription& model, const Batch& batch, const KvCache& cache) {
  std::vector<bool> seen(cache.sequences());
  std::int64_t rows = 0;
  for (const Batch::Sequence& sequence : batch.sequences) {
    check_tokens("step", model, sequence.tokens, cache.length(sequence.index));
    require(!seen[sequence.index], "step: the batch names sequence ", sequence.index, " twice");
    seen[sequence.index] = true;

    const std::int64_t count = std::ssize(sequence.tokens);
    rows += batch.logits == LogitRows::all ? count : std::min<std::int64_t>(count, 1);
  }
  return rows;
}

void check_logits(const ModelDescription& model, const Tensor& logits, std::int64_t rows) {
  const Shape expected = {rows, model.vocabulary};
  require(logits.dtype() == DType::f32 && logits.shape() == expected,
          "step: logits must be float32 ", expected, ", but are ", logits.dtype(), ' ',
          logits.shape());
  require(share_memory(logits.device(), model.device), "step: the model is on ", model.device,
          ", but the logits are on ", logits.device());
}

void embed(const Model::Impl& model, Context& context, const ChunkTables& tables,
           const Activations& hidden) {
  const std::optional<Tensor>& positions = model.embedding.positions;
  run<Embedding>(
      context, embedding_problem(model, hidden.rows),
      {
          .tokens = tables.tokens,
          .token_table = as_matrix(model.embedding.tokens, "the token table"),
          .positions = tables.batch.positions,
          .position_table = positions ? as_matrix(*positions, "the position table") : Matrix{},
          .output = hidden.values,
      });
}

/// Where a step's logits go. Each chunk fills the next rows.
struct LogitWriter {
  LogitRows wanted;
  Matrix unwritten;
};

void run_chunk(const Model::Impl& model, Context& context, const Chunk& chunk,
               const KvCache::Impl& cache, LogitWriter& logits) {
  const PackedChunk packed(chunk, cache);
  const BatchShape& shape = packed.shape();
  Context::Impl& device = context.impl();
  const Activations hidden = {
      .values = {device.scratch(Scratch::model, scratch_bytes(model, shape)),
                 hidden_row_bytes(model)},
      .rows = shape.tokens,
      .dtype = model.description.dtype,
  };
  std::byte* table_memory = hidden.values.row(hidden.rows);
  device.runtime().copy(packed.bytes(), table_memory, device.stream());
  const ChunkTables tables = packed.tables_at(table_memory);

  embed(model, context, tables, hidden);
  for (std::int64_t layer = 0; layer < std::ssize(model.blocks); ++layer) {
    const DecoderBlock& block = model.blocks[layer];
    block.attention.forward(context, hidden,
                            {.shape = shape, .tables = tables.batch, .cache = cache.layer(layer)});
    block.mlp.forward(context, hidden);
  }

  const std::int64_t count =
      logits.wanted == LogitRows::all ? hidden.rows : packed.last_row_count();
  const Rows rows = {.count = count, .gathered = count != hidden.rows};
  model.head.forward(context, head_call(model, rows),
                     {.input = hidden.values,
                      .gather = rows.gathered ? tables.last_rows : nullptr,
                      .output = logits.unwritten});
  logits.unwritten.data = logits.unwritten.row(count);
}

/// Adds all that `run_chunk` does before the head.
void prepare_blocks(const Model::Impl& model, Preparation& preparation, const BatchShape& shape) {
  preparation.reserve(Scratch::model, scratch_bytes(model, shape));
  preparation.add<Embedding>(embedding_problem(model, shape.tokens));
  for (const std::size_t index : model.distinct_blocks) {
    model.blocks[index].attention.prepare(preparation, shape, model.description.dtype);
    model.blocks[index].mlp.prepare(preparation, shape.tokens, model.description.dtype);
  }
}

void prepare_head(const Model::Impl& model, Preparation& preparation, Rows rows) {
  preparation.add<Matmul>(model.head.problem(head_call(model, rows)));
}

/// A shape that no chunk of a step within `limits` exceeds in any respect.
BatchShape largest_chunk(const ModelDescription& model, const KvCache::Impl& cache,
                         const StepLimits& limits) {
  const std::int64_t max_keys =
      std::min(model.max_context, cache.pages() * CacheLayout::kPageTokens);
  const std::int64_t tokens =
      std::min({limits.tokens, chunk_tokens(model.device), cache.sequences() * max_keys});
  return {
      .sequences = std::min(tokens, cache.sequences()),
      .tokens = tokens,
      .max_new_tokens = std::min(tokens, max_keys),
      .max_keys = max_keys,
  };
}

}  // namespace

void prepare_sequence(const Model::Impl& model, Preparation& preparation,
                      std::int64_t prompt_tokens, std::int64_t max_length) {
  const std::int64_t first_chunk = std::min(prompt_tokens, chunk_tokens(model.description.device));
  const std::int64_t last_chunk = (prompt_tokens - 1) % first_chunk + 1;
  for (const std::int64_t tokens : {first_chunk, last_chunk, std::int64_t{1}}) {
    prepare_blocks(
        model, preparation,
        {.sequences = 1, .tokens = tokens, .max_new_tokens = tokens, .max_keys = max_length});
    prepare_head(model, preparation, {.count = 1, .gathered = tokens > 1});
  }
}

void check_context(std::string_view operation, const ModelDescription& model,
                   const Context& context) {
  require(context.device() == model.device, operation, ": the model is on ", model.device,
          ", but the context is on ", context.device());
}

void check_tokens(std::string_view operation, const ModelDescription& model,
                  std::span<const std::int32_t> tokens, std::int64_t cached) {
  const std::int64_t length = cached + std::ssize(tokens);
  require(length <= model.max_context, operation, ": a sequence of ", length,
          " tokens exceeds the model's context of ", model.max_context);
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    require(tokens[index] >= 0 && tokens[index] < model.vocabulary, operation, ": token id ",
            tokens[index], ", at index ", index, ", is outside the vocabulary of 0 to ",
            model.vocabulary - 1);
  }
}

Model::Model(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

const ModelDescription& Model::description() const {
  return impl_->description;
}

KvCache Model::make_cache(const CacheOptions& options) const {
  return KvCache(std::make_unique<KvCache::Impl>(impl_->cache_layout, options));
}

void Model::step(Context& context, const Batch& batch, KvCache& cache, const Tensor& logits) const {
  check_companions("step", *impl_, context, cache);
  check_logits(description(), logits, check_batch(description(), batch, cache));
  LogitWriter writer = {.wanted = batch.logits, .unwritten = as_matrix(logits, "step: logits")};
  const std::vector<Chunk> chunks = split_batch(batch, cache, chunk_tokens(device()));

  CacheTransaction transaction(cache.impl());
  for (const Batch::Sequence& sequence : batch.sequences) {
    transaction.extend(sequence.index, std::ssize(sequence.tokens));
  }
  for (const Chunk& chunk : chunks) {
    run_chunk(*impl_, context, chunk, cache.impl(), writer);
  }
  transaction.commit();
}

void Model::prepare(Context& context, const KvCache& cache, const StepLimits& limits) const {
  check_companions("prepare", *impl_, context, cache);
  require(limits.tokens >= 1, "prepare: tokens must be at least 1, but is ", limits.tokens);
  const Impl& model = *impl_;
  const BatchShape largest = largest_chunk(description(), cache.impl(), limits);

  Preparation preparation(context.impl().hardware());
  prepare_blocks(model, preparation, largest);
  for (std::int64_t tokens = 1; tokens <= largest.tokens; ++tokens) {
    // Attention depends on how the tokens are shared out, so both extremes are added.
    BatchShape concentrated = largest;
    concentrated.tokens = tokens;
    concentrated.max_new_tokens = std::min(tokens, largest.max_new_tokens);
    concentrated.sequences = ceil_div(tokens, concentrated.max_new_tokens);
    prepare_blocks(model, preparation, concentrated);

    BatchShape spread = concentrated;
    spread.sequences = std::min(tokens, largest.sequences);
    spread.max_new_tokens = ceil_div(tokens, spread.sequences);
    if (spread != concentrated) {
      prepare_blocks(model, preparation, spread);
    }

    if (tokens <= largest.sequences) {
      prepare_head(model, preparation, {.count = tokens, .gathered = true});
    }
    if (tokens <= largest.sequences || limits.logits == LogitRows::all) {
      prepare_head(model, preparation, {.count = tokens});
    }
  }
  preparation.finish(context);
}

Tensor Model::logits(Context& context, std::span<const std::int32_t> tokens) const {
  check_context("logits", description(), context);
  check_tokens("logits", description(), tokens);
  const std::int64_t count = std::ssize(tokens);
  const std::int64_t vocabulary = description().vocabulary;
  Tensor result = Tensor::allocate(DType::f32, {count, vocabulary});
  if (count == 0) {
    return result;
  }

  // Rows of logits are long, so the device holds only a few hundred at a time.
  const std::int64_t stride = std::min(count, chunk_tokens(Device::cpu()));
  const Tensor staging = context.allocate(DType::f32, {stride, vocabulary});
  KvCache cache = make_cache({.tokens = count});
  for (std::int64_t begin = 0; begin < count; begin += stride) {
    const std::int64_t rows = std::min(stride, count - begin);
    const Batch batch = {.sequences = {{.tokens = tokens.subspan(begin, rows)}},
                         .logits = LogitRows::all};
    const Tensor part = staging.slice(0, 0, rows);
    step(context, batch, cache, part);
    context.copy(part, result.slice(0, begin, begin + rows));
  }
  return result;
}

}  // namespace narrowgauge
