#include <algorithm>
#include <utility>

#include "core/check.h"
#include "model/pass.h"

namespace narrowgauge {
namespace {

void check_companions(std::string_view operation, const Model::Impl& model, const Context& context,
                      const KvCache& cache) {
  check_context(operation, model.description, context);
  const ModelDescription& description = model.description;
  require(cache.device() == description.device && cache.dtype() == description.dtype &&
              cache.layers() == description.cache_layers,
          operation, ": the cache was made for a model of another shape, type or device");
}

void check_rope_length(const Model::Impl& model, const Batch::Sequence& sequence,
                       const CacheLedger& ledger) {
  const std::int64_t max_context = model.description.max_context;
  require(sequence.planned_length >= 0 && sequence.planned_length <= max_context,
          "step: planned_length must be from 0 to the model's context of ", max_context,
          ", but is ", sequence.planned_length);
  if (ledger.length(sequence.index) == 0 || sequence.tokens.empty()) {
    return;
  }
  const std::int64_t before = ledger.rope_length(sequence.index);
  const std::int64_t after = rope_length(sequence, ledger);
  const std::optional<std::int64_t> crossed = model.rope_switch_between(before, after);
  require(!crossed, "step: the keys of sequence ", sequence.index, " were rotated for a length of ",
          before, ", and do not suit ", after, ", as LongRoPE changes beyond ", crossed.value_or(0),
          "; release the sequence and step all its tokens again, or give a planned_length");
}

/// Returns the rows of logits that the batch yields.
std::int64_t check_batch(const Model::Impl& model, const Batch& batch, const KvCache& cache) {
  std::vector<bool> seen(cache.sequences());
  std::int64_t rows = 0;
  for (const Batch::Sequence& sequence : batch.sequences) {
    check_tokens("step", model.description, sequence.tokens, cache.length(sequence.index));
    require(!seen[sequence.index], "step: the batch names sequence ", sequence.index, " twice");
    seen[sequence.index] = true;
    check_rope_length(model, sequence, cache.impl().ledger());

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

/// Calls `observe()` after the embedding, and after each block.
template <class Observe>
void run_blocks(const Model::Impl& model, const Pass& pass, Observe observe) {
  pass.embed(model.embedding);
  observe();
  for (std::int64_t layer = 0; layer < std::ssize(model.blocks); ++layer) {
    pass.run(model.blocks[layer].attention, layer);
    pass.run(model.blocks[layer].mlp);
    observe();
  }
}

/// A shape that no chunk of a step within `limits` exceeds in any respect.
BatchShape largest_chunk(const ModelDescription& model, const CacheLedger& ledger,
                         const StepLimits& limits) {
  const std::int64_t max_keys = std::min(model.max_context, ledger.max_length());
  const std::int64_t tokens =
      std::min({limits.tokens, ledger.options().batch_tokens, ledger.sequences() * max_keys});
  return {
      .sequences = std::min(tokens, ledger.sequences()),
      .tokens = tokens,
      .max_new_tokens = std::min(tokens, max_keys),
      .max_keys = max_keys,
  };
}

}  // namespace

std::optional<std::int64_t> Model::Impl::rope_switch_between(std::int64_t first,
                                                             std::int64_t second) const {
  const auto found = std::ranges::find_if(
      rope_switches, [&](std::int64_t length) { return (first > length) != (second > length); });
  return found != rope_switches.end() ? std::optional(*found) : std::nullopt;
}

void run_step(const Model::Impl& model, Context& context, const Step& step, StepReplays* replays) {
  check_companions("step", model, context, step.cache);
  check_logits(model.description, step.logits, check_batch(model, step.batch, step.cache));
  const LogitRows wanted = step.batch.logits;
  Matrix unwritten = as_matrix(step.logits, "step: logits");
  const auto run = [&](const Pass& pass) {
    const auto work = [&] {
      context.impl().run_series([&] {
        run_blocks(model, pass, [] {});
        pass.run_head(model.head, wanted, unwritten);
      });
    };
    // A replay would leave out the exchanges between ranks.
    if (replays != nullptr && !is_split(model.parallel)) {
      replays->run(context, pass.form(wanted, unwritten), work);
    } else {
      work();
    }
    unwritten.data = unwritten.row(pass.logit_rows(wanted));
  };
  Pass::for_each(model.description, context, step.batch, step.cache.impl(), run, model.ranks);
}

void prepare_steps(const Model::Impl& model, Preparation& preparation, const KvCache& cache,
                   const StepLimits& limits) {
  const BatchShape largest = largest_chunk(model.description, cache.impl().ledger(), limits);
  Pass::prepare_blocks(model, preparation, cache.impl(), largest);
  for (std::int64_t tokens = 1; tokens <= largest.tokens; ++tokens) {
    // Attention depends on how the tokens are shared out, so both extremes are added.
    BatchShape concentrated = largest;
    concentrated.tokens = tokens;
    concentrated.max_new_tokens = std::min(tokens, largest.max_new_tokens);
    concentrated.sequences = ceil_div(tokens, concentrated.max_new_tokens);
    Pass::prepare_blocks(model, preparation, cache.impl(), concentrated);

    BatchShape spread = concentrated;
    spread.sequences = std::min(tokens, largest.sequences);
    spread.max_new_tokens = ceil_div(tokens, spread.sequences);
    if (spread != concentrated) {
      Pass::prepare_blocks(model, preparation, cache.impl(), spread);
    }

    if (tokens <= largest.sequences) {
      Pass::prepare_head(model, preparation, {.count = tokens, .gathered = true});
    }
    if (tokens <= largest.sequences || limits.logits == LogitRows::all) {
      Pass::prepare_head(model, preparation, {.count = tokens});
    }
  }
}

void prepare_prompts(const Model::Impl& model, Preparation& preparation, const KvCache& cache,
                     const Batch& batch) {
  for (const Chunk& chunk : split_batch(batch, cache.impl().ledger())) {
    const BatchShape shape = shape_of(chunk);
    Pass::prepare_blocks(model, preparation, cache.impl(), shape);
    if (const std::int64_t rows = std::ranges::count(chunk, true, &Run::is_last); rows > 0) {
      Pass::prepare_head(model, preparation, {.count = rows, .gathered = rows != shape.tokens});
    }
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
  CacheOptions chunked = options;
  chunked.batch_tokens = std::min(options.batch_tokens, chunk_tokens(device()));
  return {device(), description().dtype, description().cache_layers, chunked};
}

void Model::step(Context& context, const Batch& batch, KvCache& cache, const Tensor& logits) const {
  run_step(*impl_, context, {.batch = batch, .cache = cache, .logits = logits});
}

void Model::prepare(Context& context, const KvCache& cache, const StepLimits& limits) const {
  check_companions("prepare", *impl_, context, cache);
  require(limits.tokens >= 1, "prepare: tokens must be at least 1, but is ", limits.tokens);
  Preparation preparation(context.impl().hardware());
  prepare_steps(*impl_, preparation, cache, limits);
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
    const Batch batch = {
        .sequences = {{.tokens = tokens.subspan(begin, rows), .planned_length = count}},
        .logits = LogitRows::all};
    const Tensor part = staging.slice(0, 0, rows);
    step(context, batch, cache, part);
    context.copy(part, result.slice(0, begin, begin + rows));
  }
  return result;
}

Tensor Model::hidden_states(Context& context, std::span<const std::int32_t> tokens) const {
  const ModelDescription& model = description();
  check_context("hidden_states", model, context);
  check_tokens("hidden_states", model, tokens);
  const std::int64_t count = std::ssize(tokens);
  Tensor result = Tensor::allocate(DType::f32, {model.layers + 1, count, model.hidden_size});
  if (count == 0) {
    return result;
  }

  KvCache cache = make_cache({.tokens = count});
  std::int64_t done = 0;
  const auto record = [&](const Pass& pass) {
    std::int64_t layer = 0;
    run_blocks(*impl_, pass, [&] {
      pass.read_hidden(result.slice(0, layer, layer + 1).slice(1, done, done + pass.tokens()));
      ++layer;
    });
    done += pass.tokens();
  };
  Pass::for_each(model, context, {.sequences = {{.tokens = tokens}}}, cache.impl(), record,
                 impl_->ranks);
  return result;
}

}  // namespace narrowgauge
