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

std::int64_t first_pick(const BatchShape& shape) {
  return shape.tokens + shape.sequences;
}

std::int64_t extra_words(const BatchShape& shape, const PassRanks& ranks) {
  return first_pick(shape) + (ranks.vocabulary ? shape.tokens : 0);
}

/// The model's scratch holds a chunk's hidden states, and then its tables.
std::int64_t scratch_bytes(const ModelDescription& model, const CacheLedger& ledger,
                           const BatchShape& shape, const PassRanks& ranks) {
  return shape.tokens * hidden_row_bytes(model) +
         PackedBatch::max_bytes(shape, ledger, extra_words(shape, ranks));
}

/// It changes only with the page table's width, so that a page's worth of steps have one form.
std::int64_t steady_key_bound(const ModelDescription& model, const CacheLedger& ledger,
                              std::int64_t keys) {
  const std::int64_t limit = std::min(model.max_context, ledger.max_length());
  return std::clamp(limit, keys, round_up(keys, ledger.options().page_tokens));
}

AttentionBatch::Sequences sequences_of(const Chunk& chunk) {
  AttentionBatch::Sequences sequences;
  sequences.reserve(chunk.size());
  for (const Run& run : chunk) {
    sequences.push_back({.index = run.sequence,
                         .tokens = std::ssize(run.tokens),
                         .planned_length = run.rope_length});
  }
  return sequences;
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
                    KvCache::Impl& cache, const std::function<void(const Pass&)>& visit,
                    const PassRanks& ranks) {
  CacheLedger& ledger = cache.ledger();
  const std::vector<Chunk> chunks = split_batch(batch, ledger);
  // Later chunks free pages behind windows, after which there is no way back.
  if (chunks.size() > 1) {
    check_room(chunks, ledger);
  }
  std::vector<CacheLedger::Mark> marks;
  marks.reserve(batch.sequences.size());
  for (const Batch::Sequence& sequence : batch.sequences) {
    marks.push_back(ledger.mark(sequence.index));
  }

  try {
    for (const Chunk& chunk : chunks) {
      visit(Pass(model, context, chunk, cache, ranks));
    }
  } catch (...) {
    for (const CacheLedger::Mark& mark : marks) {
      ledger.restore(mark);
    }
    throw;
  }
}

void Pass::prepare_blocks(const Model::Impl& model, Preparation& preparation,
                          const KvCache::Impl& cache, const BatchShape& shape) {
  const ModelDescription& description = model.description;
  preparation.reserve(Scratch::model,
                      scratch_bytes(description, cache.ledger(), shape, model.ranks));
  model.embedding.tokens.prepare(preparation, shape.tokens);
  preparation.add<Embedding>(embedding_problem(description, model.embedding, shape.tokens));
  const DType dtype = description.dtype;
  if (const std::optional<VocabularySplit>& split = model.ranks.vocabulary) {
    split->prepare_embed(preparation, dense_call(shape.tokens, dtype), description.hidden_size);
  }
  if (const std::optional<TokenSplit>& split = model.ranks.tokens) {
    split->prepare(preparation, dense_call(shape.tokens, dtype), description.hidden_size);
  }
  const CallShape own = dense_call(model.ranks.own_rows(shape.tokens).count, dtype);
  for (const std::int64_t index : model.distinct_blocks) {
    std::visit(
        [&](const auto& layer) { layer.prepare(preparation, shape, cache.format(index), own); },
        model.blocks[index].attention);
    std::visit([&](const auto& layer) { layer.prepare(preparation, own.rows.count, dtype); },
               model.blocks[index].mlp);
  }
}

void Pass::prepare_head(const Model::Impl& model, Preparation& preparation, Rows rows) {
  model.head.prepare(preparation, head_call(model.description, rows));
  if (model.ranks.vocabulary) {
    model.ranks.vocabulary->prepare_logits(preparation, rows.count);
  }
}

Pass::Pass(const ModelDescription& model, Context& context, const Chunk& chunk,
           KvCache::Impl& cache, const PassRanks& ranks)
    : model_(model), context_(context), cache_(cache), ranks_(ranks) {
  const BatchShape shape = shape_of(chunk);
  const AttentionBatch::Sequences sequences = sequences_of(chunk);
  PackedBatch packed(BatchForm::appending, sequences, &cache.ledger(), extra_words(shape, ranks));

  const std::span<std::int32_t> last_rows = packed.extra().subspan(shape.tokens);
  std::int64_t row = 0;
  for (const Run& run : chunk) {
    std::ranges::copy(run.tokens, packed.extra().begin() + row);
    row += std::ssize(run.tokens);
    if (run.is_last) {
      last_rows[last_row_count_++] = static_cast<std::int32_t>(row - 1);
    }
  }

  if (ranks.vocabulary) {
    ranks.vocabulary->localise(packed.extra().first(shape.tokens),
                               packed.extra().subspan(first_pick(shape)));
  }

  std::byte* scratch =
      context.impl().scratch(Scratch::model, scratch_bytes(model, cache.ledger(), shape, ranks));
  hidden_ = {
      .values = {scratch, hidden_row_bytes(model)}, .rows = shape.tokens, .dtype = model.dtype};
  packed.append_to(context, cache);
  batch_ = packed.upload(context, hidden_.values.row(hidden_.rows));
  batch_.traits.shape.max_keys = steady_key_bound(model, cache.ledger(), shape.max_keys);
}

Activations Pass::own_hidden() const {
  const Interval rows = ranks_.own_rows(tokens());
  return {.values = {hidden_.values.row(rows.first), hidden_.values.row_bytes},
          .rows = rows.count,
          .dtype = hidden_.dtype};
}

void Pass::join_hidden() const {
  if (ranks_.tokens) {
    ranks_.tokens->join(context_, hidden_, model_.hidden_size);
  }
}

void Pass::embed(const EmbeddingTables& embedding) const {
  const std::optional<Tensor>& positions = embedding.positions;
  const TokenTable::Rows rows = embedding.tokens.look_up(context_, batch_.extra, tokens());
  const auto look_up = [&](const Matrix& output) {
    narrowgauge::run<Embedding>(
        context_, embedding_problem(model_, embedding, tokens()),
        {
            .tokens = rows.indices,
            .token_table = rows.table,
            .positions = batch_.tables.positions,
            .position_table = positions ? as_matrix(*positions, "the position table") : Matrix{},
            .output = output,
        });
  };
  if (ranks_.vocabulary) {
    const std::int32_t* picks = batch_.extra + first_pick(batch_.traits.shape);
    ranks_.vocabulary->embed(context_, look_up, picks, hidden_, model_.hidden_size);
  } else {
    look_up(hidden_.values);
  }
}

void Pass::run(const BlockAttention& attention, std::int64_t cache_layer) const {
  const LayerBatch batch = batch_.for_layer(cache_, cache_layer);
  std::visit([&](const auto& layer) { layer.forward(context_, own_hidden(), batch); }, attention);
}

void Pass::run(const BlockMlp& mlp) const {
  std::visit([&](const auto& layer) { layer.forward(context_, own_hidden()); }, mlp);
}

void Pass::observe(const BlockAttention& attention, std::int64_t cache_layer,
                   const Observer& observer) const {
  const LayerBatch batch = batch_.for_layer(cache_, cache_layer);
  std::visit([&](const auto& layer) { layer.observe(context_, hidden_, batch, observer); },
             attention);
}

Tensor Pass::run_and_read_routes(const RoutedMlp& mixture) const {
  const Shape shape = {tokens(), mixture.router().routing().value().top_k};
  const Tensor ids = context_.allocate(DType::i32, shape);
  const Tensor weights = context_.allocate(DType::f32, shape);
  mixture.forward(context_, {.tokens = tokens(), .dtype = hidden_.dtype},
                  {.input = hidden_.values,
                   .residual = hidden_.values,
                   .output = hidden_.values,
                   .ids = static_cast<std::int32_t*>(ids.data()),
                   .weights = static_cast<float*>(weights.data())});
  Tensor routes = Tensor::allocate(DType::i32, shape);
  context_.copy(ids, routes);
  return routes;
}

void Pass::run_head(const AdaptedProjection& head, LogitRows wanted, const Matrix& logits) const {
  const std::int64_t count = logit_rows(wanted);
  if (count == 0) {
    return;
  }
  join_hidden();
  const Rows rows = {.count = count, .gathered = count != tokens()};
  const auto multiply = [&](const Matrix& output) {
    head.forward(context_, head_call(model_, rows),
                 {.input = hidden_.values,
                  .gather = rows.gathered ? batch_.extra + tokens() : nullptr,
                  .output = output});
  };
  if (ranks_.vocabulary) {
    ranks_.vocabulary->join_logits(context_, multiply, count, logits);
  } else {
    multiply(logits);
  }
}

StepReplays::Form Pass::form(LogitRows wanted, const Matrix& logits) const {
  return {.shape = batch_.traits.shape,
          .hidden = hidden_.values.data,
          .logits = logits.data,
          .logit_rows = logit_rows(wanted)};
}

Tensor Pass::padded_hidden() const {
  const Shape shape = {tokens(), hidden_.values.row_bytes / bytes_of(hidden_.dtype, 1)};
  return Tensor::view(hidden_.values.data, hidden_.dtype, shape, {.device = context_.device()});
}

void Pass::read_hidden(const Tensor& destination) const {
  join_hidden();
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
