#include "model/pass.h"

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "formats/numbers.h"

namespace narrowgauge {
namespace {

std::int64_t hidden_row_bytes(const ModelDescription& model) {
  return aligned_row_bytes(model.dtype, model.hidden_size);
}

/// The model's scratch holds a chunk's hidden states, and then its tables.
std::int64_t scratch_bytes(const ModelDescription& model, const BatchShape& shape) {
  return shape.tokens * hidden_row_bytes(model) + PackedChunk::max_bytes(shape);
}

Embedding::Problem embedding_problem(const ModelDescription& model,
                                     const EmbeddingTables& embedding, std::int64_t tokens) {
  return {
      .tokens = tokens,
      .columns = model.hidden_size,
      .table = embedding.tokens.dtype(),
      .output = model.dtype,
      .scale = embedding.scale,
  };
}

CallShape head_call(const ModelDescription& model, Rows rows) {
  return {.rows = rows, .input = model.dtype, .output = DType::f32};
}

std::span<float> row_of(const Tensor& matrix, std::int64_t row) {
  return {as_matrix(matrix, "hidden states").row<float>(row),
          static_cast<std::size_t>(columns_of(matrix))};
}

}  // namespace

void Pass::for_each(const ModelDescription& model, Context& context, const Batch& batch,
                    KvCache::Impl& cache, const std::function<void(const Pass&)>& visit) {
  const std::vector<Chunk> chunks = split_batch(batch, cache, chunk_tokens(context.device()));
  CacheTransaction transaction(cache);
  for (const Batch::Sequence& sequence : batch.sequences) {
    if (!sequence.tokens.empty()) {
      transaction.extend(sequence.index, std::ssize(sequence.tokens), rope_length(sequence, cache));
    }
  }
  transaction.copy_pages(context);
  for (const Chunk& chunk : chunks) {
    visit(Pass(model, context, chunk, cache));
  }
  transaction.commit();
}

void Pass::prepare_blocks(const Model::Impl& model, Preparation& preparation,
                          const BatchShape& shape) {
  const ModelDescription& description = model.description;
  preparation.reserve(Scratch::model, scratch_bytes(description, shape));
  model.embedding.tokens.prepare(preparation, shape.tokens);
  preparation.add<Embedding>(embedding_problem(description, model.embedding, shape.tokens));
  for (const std::size_t index : model.distinct_blocks) {
    model.blocks[index].attention.prepare(preparation, shape, {}, description.dtype);
    model.blocks[index].mlp.prepare(preparation, shape.tokens, description.dtype);
  }
}

void Pass::prepare_head(const Model::Impl& model, Preparation& preparation, Rows rows) {
  preparation.add<Matmul>(model.head.problem(head_call(model.description, rows)));
}

Pass::Pass(const ModelDescription& model, Context& context, const Chunk& chunk,
           const KvCache::Impl& cache)
    : model_(model), context_(context), cache_(cache), packed_(chunk, cache) {
  Context::Impl& device = context.impl();
  hidden_ = {
      .values = {device.scratch(Scratch::model, scratch_bytes(model, packed_.shape())),
                 hidden_row_bytes(model)},
      .rows = packed_.shape().tokens,
      .dtype = model.dtype,
  };
  std::byte* table_memory = hidden_.values.row(hidden_.rows);
  device.runtime().copy(packed_.bytes(), table_memory, device.stream());
  tables_ = packed_.tables_at(table_memory);
}

void Pass::embed(const EmbeddingTables& embedding) const {
  const std::optional<Tensor>& positions = embedding.positions;
  const TokenTable::Rows rows = embedding.tokens.look_up(context_, tables_.tokens, tokens());
  narrowgauge::run<Embedding>(
      context_, embedding_problem(model_, embedding, tokens()),
      {
          .tokens = rows.indices,
          .token_table = rows.table,
          .positions = tables_.batch.positions,
          .position_table = positions ? as_matrix(*positions, "the position table") : Matrix{},
          .output = hidden_.values,
      });
}

void Pass::run(const DecoderAttention& attention, std::int64_t cache_layer) const {
  attention.forward(context_, hidden_,
                    {.traits = {.shape = packed_.shape()},
                     .tables = tables_.batch,
                     .cache = cache_.layer(cache_layer)});
}

void Pass::run(const Mlp& mlp) const {
  mlp.forward(context_, hidden_);
}

std::int64_t Pass::run_head(const Projection& head, LogitRows wanted, const Matrix& logits) const {
  const std::int64_t count = wanted == LogitRows::all ? tokens() : packed_.last_row_count();
  const Rows rows = {.count = count, .gathered = count != tokens()};
  head.forward(context_, head_call(model_, rows),
               {.input = hidden_.values,
                .gather = rows.gathered ? tables_.last_rows : nullptr,
                .output = logits});
  return count;
}

Tensor Pass::padded_hidden() const {
  const Shape shape = {tokens(), hidden_.values.row_bytes / bytes_of(hidden_.dtype, 1)};
  return Tensor::view(hidden_.values.data, hidden_.dtype, shape, {.device = context_.device()});
}

void Pass::read_hidden(const Tensor& destination) const {
  const Tensor padded = Tensor::allocate(hidden_.dtype, padded_hidden().shape());
  context_.copy(padded_hidden(), padded);
  const Matrix rows = as_matrix(padded, "hidden states");
  for (std::int64_t row = 0; row < tokens(); ++row) {
    load_numbers(rows.row(row), hidden_.dtype, row_of(destination, row));
  }
}

void Pass::write_hidden(const Tensor& source) const {
  const Tensor padded = Tensor::allocate(hidden_.dtype, padded_hidden().shape());
  const Matrix rows = as_matrix(padded, "hidden states");
  for (std::int64_t row = 0; row < tokens(); ++row) {
    store_numbers(rows.row(row), hidden_.dtype, row_of(source, row));
  }
  context_.copy(padded, padded_hidden());
}

}  // namespace narrowgauge
