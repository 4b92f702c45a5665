#include <algorithm>
#include <cmath>
#include <random>

#include "formats/numbers.h"
#include "layers/context_impl.h"
#include "layers/kv_cache_impl.h"
#include "model/tiny_checkpoint.h"
#include "narrowgauge/error.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

constexpr std::int64_t kVocabulary = TinyCheckpoint::kVocabulary;
/// Sums in another order, in fp32.
constexpr double kReordering = 2e-5;

class Step : public DeviceTest {
 protected:
  [[nodiscard]] static Model load(const TinyCheckpoint& checkpoint = TinyCheckpoint::llama()) {
    return checkpoint.load({.device = GetParam(), .dtype = DType::f32});
  }

  /// Returns the step's logits, on the host.
  static Tensor step(const Model& model, Context& context, const Batch& batch, KvCache& cache) {
    std::int64_t rows = 0;
    for (const Batch::Sequence& sequence : batch.sequences) {
      const std::int64_t count = std::ssize(sequence.tokens);
      rows += batch.logits == LogitRows::last && count > 0 ? 1 : count;
    }
    const Tensor logits = context.allocate(DType::f32, {rows, kVocabulary});
    model.step(context, batch, cache, logits);
    Tensor on_host = Tensor::allocate(DType::f32, logits.shape());
    context.copy(logits, on_host);
    return on_host;
  }
};

Tensor row_of(const Tensor& matrix, std::int64_t row) {
  return matrix.slice(0, row, row + 1);
}

/// A last bit can send an activation to the next code, and the difference then spreads.
double flipped_codes(const Scheme& scheme) {
  if (!scheme.activations) {
    return 0;
  }
  const DType element = scheme.activations->element;
  return element == DType::i8 ? 0.04 : 2.4 * unit_roundoff(element);
}

void expect_like_reference(const TinyCheckpoint& checkpoint, LoadOptions options, Device device) {
  const Scheme& scheme = options.scheme.value();
  const DType dtype = options.dtype.value();
  SCOPED_TRACE(concat(checkpoint.config.at("model_type"), ' ', scheme.name(), ' ', dtype));
  const auto logits_on = [&](Device where) {
    options.device = where;
    return logits_of(checkpoint.load(options), random_tokens(70));
  };
  EXPECT_LT(relative_error(logits_on(device), logits_on(Device::reference())),
            kReordering + 8 * unit_roundoff(dtype) + flipped_codes(scheme));
}

TEST_P(Step, MatchesTheReferenceInEveryTypeForEachKindOfOperand) {
  for (const TinyCheckpoint& checkpoint : {TinyCheckpoint::llama(), TinyCheckpoint::gpt2()}) {
    for (const std::string_view name : {"none", "w8a16", "w4a16", "w8a8-int8", "w8a8-fp8"}) {
      for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
        expect_like_reference(checkpoint, {.scheme = Scheme::named(name), .dtype = dtype},
                              GetParam());
      }
    }
  }
}

TEST_P(Step, MatchesTheReferenceInEveryScheme) {
  for (const std::string_view name : Scheme::names()) {
    expect_like_reference(TinyCheckpoint::llama(),
                          {.scheme = Scheme::named(name), .dtype = DType::f32}, GetParam());
  }
}

TEST_P(Step, FastMathRoundsMxActivationsMoreFinely) {
  const Tokens tokens = random_tokens(20);
  const auto logits_in = [&](const Scheme& scheme, Math math) {
    const LoadOptions options = {
        .device = GetParam(), .scheme = scheme, .dtype = DType::f32, .math = math};
    return logits_of(TinyCheckpoint::llama().load(options), tokens);
  };
  const Scheme mxfp4 = Scheme::named("mxfp4");
  const Tensor weight_only = logits_in({.weights = mxfp4.weights}, Math::exact);
  EXPECT_LT(relative_error(logits_in(mxfp4, Math::fast), weight_only),
            relative_error(logits_in(mxfp4, Math::exact), weight_only) / 2);
}

TEST_P(Step, QuantizedLogitsStayNearTheFloatOnes) {
  const Tokens tokens = random_tokens(20);
  const Tensor exact = logits_of(load(), tokens);
  const Scheme int8 = Scheme::named("w8a16");
  for (LoadOptions options : {LoadOptions{.scheme = int8}, LoadOptions{.head_scheme = int8}}) {
    options.device = GetParam();
    options.dtype = DType::f32;
    const double error =
        relative_error(logits_of(TinyCheckpoint::llama().load(options), tokens), exact);
    EXPECT_GT(error, 1e-3);
    EXPECT_LT(error, 4e-2);
  }
}

TEST_P(Step, CachedTokensEqualOnePass) {
  const Tokens tokens = random_tokens(140);
  for (const Model& model : {load(TinyCheckpoint::llama()), load(TinyCheckpoint::gpt2()),
                             load(TinyCheckpoint::windowed())}) {
    const Tensor expected = logits_of(model, tokens);
    Context context(GetParam());
    KvCache cache = model.make_cache({.tokens = 140});
    std::int64_t done = 0;
    for (const std::int64_t count : {1, 61, 1, 1, 1, 1, 70, 3, 1}) {
      const Batch batch = {.sequences = {{.tokens = std::span(tokens).subspan(done, count)}}};
      done += count;
      EXPECT_LT(relative_error(step(model, context, batch, cache), row_of(expected, done - 1)),
                kReordering);
      EXPECT_EQ(cache.length(0), done);
    }
  }
}

/// Rotates by the long factors beyond 40 tokens.
TinyCheckpoint long_rope() {
  TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  checkpoint.config["rope_scaling"] =
      R"({"type": "longrope", "original_max_position_embeddings": 40,
      "short_factor": [1, 1, 1, 1, 2, 2, 2, 2], "long_factor": [2, 3, 4, 5, 6, 7, 8, 9]})";
  return checkpoint;
}

TEST_P(Step, APlannedLengthKeepsOneRotation) {
  const Model model = load(long_rope());
  const Tokens tokens = random_tokens(50);
  const std::span text(tokens);
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 200, .sequences = 2});

  const Tensor starts =
      step(model, context,
           {.sequences = {{.index = 0, .tokens = text.first(30), .planned_length = 50},
                          {1, text.first(30)}}},
           cache);
  const Tensor whole = logits_of(model, tokens);
  EXPECT_LT(relative_error(row_of(starts, 0), row_of(whole, 29)), kReordering);
  EXPECT_LT(relative_error(row_of(starts, 1), row_of(logits_of(model, random_tokens(30)), 29)),
            kReordering);
  EXPECT_GT(relative_error(row_of(starts, 1), row_of(starts, 0)), 0.01);

  const auto run = [&](const Batch::Sequence& sequence) {
    return step(model, context, {.sequences = {sequence}}, cache);
  };
  EXPECT_REFUSED(run({1, text.subspan(30)}), "LongRoPE changes beyond 40");
  EXPECT_REFUSED(run({0, text.subspan(30, 1)}), "rotated for a length of 50");
  EXPECT_REFUSED(run({.tokens = text.subspan(30), .planned_length = 4401}), "planned_length");
  EXPECT_LT(relative_error(run({0, text.subspan(30)}), row_of(whole, 49)), kReordering);
}

TEST_P(Step, HiddenStatesDoNotShowChunks) {
  const Model model = load();
  const std::int64_t count = GetParam().is_host() ? 520 : 4100;
  Context context(GetParam());
  const Tensor whole = model.hidden_states(context, random_tokens(count));
  ASSERT_EQ(whole.shape(), (Shape{3, count, TinyCheckpoint::kHidden}));
  EXPECT_LT(relative_error(whole.slice(1, 0, 9), model.hidden_states(context, random_tokens(9))),
            kReordering);

  // The embedding of the last token, which is in the second chunk.
  const Tensor last = model.hidden_states(context, Tokens{random_tokens(count).back()});
  EXPECT_TRUE(all_equal(convert(whole.slice(0, 0, 1).slice(1, count - 1, count), DType::f32),
                        last.slice(0, 0, 1)));
  EXPECT_EQ(model.hidden_states(context, {}).shape(), (Shape{3, 0, TinyCheckpoint::kHidden}));
}

TEST_P(Step, ChunksDoNotShow) {
  // More than the device takes at once. The last sequence straddles the end of a chunk.
  const std::int64_t sequences = GetParam().is_host() ? 2 : 14;
  const Model model = load();
  std::vector<Tokens> texts;
  Batch batch;
  for (std::int64_t index = 0; index < sequences; ++index) {
    texts.push_back(random_tokens(300, index));
    batch.sequences.push_back({.index = index, .tokens = texts.back()});
  }
  Context context(GetParam());
  const auto run = [&](LogitRows rows) {
    KvCache cache = model.make_cache({.tokens = 300 * sequences, .sequences = sequences});
    return step(model, context, {.sequences = batch.sequences, .logits = rows}, cache);
  };
  const Tensor all = run(LogitRows::all);
  const Tensor last = run(LogitRows::last);

  for (std::int64_t index = 0; index < sequences; ++index) {
    const Tensor alone = logits_of(model, texts[index]);
    EXPECT_LT(relative_error(all.slice(0, 300 * index, 300 * (index + 1)), alone), kReordering);
    EXPECT_LT(relative_error(row_of(last, index), row_of(alone, 299)), kReordering);
  }
}

TEST_P(Step, AllLogitsOfALongTextEqualOneStep) {
  const Model model = load();
  const Tokens tokens = random_tokens(600);
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 600});
  const Tensor last = step(model, context, {.sequences = {{.tokens = tokens}}}, cache);
  EXPECT_LT(relative_error(row_of(model.logits(context, tokens), 599), last), kReordering);
}

TEST_P(Step, NeighboursAndPageOrderDoNotMatter) {
  const Model model = load();
  const Tokens first = random_tokens(130, 1);
  const Tokens second = random_tokens(66, 2);
  const Tokens passing = random_tokens(100, 3);
  const std::span first_span(first);
  const std::span second_span(second);
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 256, .sequences = 3});

  step(model, context, {.sequences = {{2, passing}, {0, first_span.first(60)}}}, cache);
  step(model, context, {.sequences = {{1, second_span.first(65)}}}, cache);
  cache.release(2);
  const Tensor logits = step(
      model, context,
      {.sequences = {{1, second_span.subspan(65)}, {2, {}}, {0, first_span.subspan(60)}}}, cache);

  EXPECT_LT(relative_error(row_of(logits, 0), row_of(logits_of(model, second), 65)), kReordering);
  EXPECT_LT(relative_error(row_of(logits, 1), row_of(logits_of(model, first), 129)), kReordering);
}

/// Makes every slot NaN.
void poison(Context& context, const KvCache& cache) {
  const std::span memory(cache.impl().pages(0).keys, cache.bytes());
  context.impl().runtime().fill(memory, std::byte{0xFF}, context.impl().stream());
}

TEST_P(Step, AWindowedLayerReusesItsPages) {
  const Model model = load(TinyCheckpoint::windowed());
  const Tokens tokens = random_tokens(400);
  Context context(GetParam());
  KvCache whole = model.make_cache({.tokens = 400, .contiguous = true});
  const Tensor expected =
      step(model, context, {.sequences = {{.tokens = tokens}}, .logits = LogitRows::all}, whole);

  KvCache cache = model.make_cache(
      {.tokens = 400, .sequences = 2, .page_tokens = 16, .batch_tokens = 30, .rewind_tokens = 0});
  EXPECT_EQ(cache.pages(0), 26);
  EXPECT_EQ(cache.pages(1), 8);
  poison(context, cache);
  for (const std::int64_t count : {100, 1, 1, 250, 1, 47}) {
    const std::int64_t done = cache.length(0);
    const Batch::Sequence sequence = {0, std::span(tokens).subspan(done, count)};
    if (done > 16) {
      // Its first chunks would fit.
      EXPECT_REFUSED(step(model, context, {.sequences = {sequence, {1, tokens}}}, cache), "full");
    }
    EXPECT_LT(relative_error(step(model, context, {.sequences = {sequence}}, cache),
                             row_of(expected, done + count - 1)),
              kReordering);
  }
}

TEST_P(Step, AStepThatRunsOutOfMemoryIsUndone) {
  const Model model = load();
  const Tokens tokens = random_tokens(100);
  const Batch rest = {.sequences = {{0, std::span(tokens).subspan(30)}}};
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 100});
  step(model, context, {.sequences = {{0, std::span(tokens).first(30)}}}, cache);

  // Enough for the context, the logits and the hidden states, but not for the first layer.
  int allowed = 3;
  Context starved(GetParam(), {.allocator = [&](std::size_t bytes) {
                    return allowed-- > 0 ? context.impl().allocate(static_cast<std::int64_t>(bytes))
                                         : nullptr;
                  }});
  EXPECT_THROW(step(model, starved, rest, cache), DeviceError);
  starved.synchronize();
  EXPECT_EQ(cache.length(0), 30);
  EXPECT_LT(relative_error(step(model, context, rest, cache), row_of(logits_of(model, tokens), 99)),
            kReordering);
}

TEST_P(Step, MemoryGrowsNoFasterThanTheContext) {
  const auto bytes_for = [](const std::string& full_layers, std::int64_t tokens) {
    TinyCheckpoint checkpoint = TinyCheckpoint::windowed();
    checkpoint.config["max_position_embeddings"] = "80000";
    checkpoint.config["max_window_layers"] = full_layers;
    const Model model = load(checkpoint);
    CountingContext counting(GetParam());
    const KvCache cache = model.make_cache({.tokens = tokens, .batch_tokens = 32});
    model.prepare(counting.context, cache, {.tokens = tokens});
    return cache.bytes() + counting.bytes;
  };
  const std::int64_t cache_a_token = load().description().cache_bytes_per_token;
  // The page tables have 4 bytes for 64 tokens.
  EXPECT_LT(bytes_for("2", 80'000) - bytes_for("2", 8'000), 72'000 * (cache_a_token + 1));
  EXPECT_LT(bytes_for("0", 80'000) - bytes_for("0", 8'000), 72'000);
}

TEST_P(Step, AnyScheduleOnATightCacheEqualsEachTextAlone) {
  constexpr std::int64_t kSequences = 4;
  const Model model = load();
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 256, .sequences = kSequences});
  poison(context, cache);
  std::vector<Tokens> texts(kSequences);
  std::mt19937 random(5);  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };

  int refusals = 0;
  for (int round = 0; round < 30; ++round) {
    SCOPED_TRACE(round);
    const std::int64_t changed = below(kSequences);
    const std::int64_t source = below(kSequences);
    cache.fork(source, changed);
    texts[changed] = texts[source];
    if (below(2) == 0) {
      texts[changed].resize(below(cache.length(changed) + 1));
      cache.truncate(changed, std::ssize(texts[changed]));
    }

    const Tokens few = random_tokens(1 + below(3), round);
    const Tokens many = random_tokens(1 + below(90), 100 + round);
    const std::int64_t neighbour = (changed + 1 + below(kSequences - 1)) % kSequences;
    const Batch batch = {.sequences = {{changed, few}, {neighbour, many}}};
    try {
      const Tensor logits = step(model, context, batch, cache);
      for (const std::int64_t row : {0, 1}) {
        const Batch::Sequence& sequence = batch.sequences[row];
        Tokens& text = texts[sequence.index];
        text.insert(text.end(), sequence.tokens.begin(), sequence.tokens.end());
        const Tensor alone = row_of(logits_of(model, text), std::ssize(text) - 1);
        EXPECT_LT(relative_error(row_of(logits, row), alone), kReordering);
      }
    } catch (const InvalidArgument& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("cache: it is full")) << error.what();
      ++refusals;
    }
    for (std::int64_t index = 0; index < kSequences; ++index) {
      ASSERT_EQ(cache.length(index), std::ssize(texts[index]));
    }
  }
  EXPECT_GT(refusals, 0);
  EXPECT_LT(refusals, 15);

  for (std::int64_t index = 0; index < kSequences; ++index) {
    cache.release(index);
  }
  EXPECT_EQ(cache.impl().ledger().pools().front().free_pages(), cache.pages());
}

TEST_P(Step, ARefusedStepLeavesTheCacheAsItWas) {
  const Model model = load();
  const Tokens tokens = random_tokens(100);
  const std::span start = std::span(tokens).first(30);
  const std::span rest = std::span(tokens).subspan(30);
  const Tokens unknown = {1, kVocabulary};
  const Tokens negative = {-1};
  const Tokens endless = random_tokens(TinyCheckpoint::kContext - 29);
  Context context(GetParam());
  KvCache cache = model.make_cache({.tokens = 128, .sequences = 2});
  const auto run = [&](const std::vector<Batch::Sequence>& sequences) {
    return step(model, context, {.sequences = sequences}, cache);
  };

  run({{0, start}});
  EXPECT_REFUSED(run({{0, rest}, {1, tokens}}), "full");
  EXPECT_REFUSED(run({{0, rest}, {1, unknown}}), "token id 101, at index 1");
  EXPECT_REFUSED(run({{0, negative}}), "token id -1");
  EXPECT_REFUSED(run({{0, endless}}), "4401 tokens exceeds the model's context of 4400");
  EXPECT_REFUSED(run({{0, rest}, {0, rest}}), "sequence 0 twice");
  EXPECT_REFUSED(run({{0, rest}, {2, rest}}), "from 0 to 1, but is 2");

  EXPECT_EQ(cache.length(0), 30);
  EXPECT_EQ(cache.length(1), 0);
  EXPECT_LT(relative_error(run({{0, rest}}), row_of(logits_of(model, tokens), 99)), kReordering);
}

TEST_P(Step, RefusesCompanionsThatDoNotFit) {
  const Model model = load();
  const Tokens tokens = {1, 2};
  const Batch batch = {.sequences = {{.tokens = tokens}}};
  Context context(GetParam());
  Context elsewhere(GetParam() == Device::cpu() ? Device::reference() : Device::cpu());
  KvCache cache = model.make_cache({.tokens = 2});
  KvCache foreign = load(TinyCheckpoint::gpt2()).make_cache({.tokens = 2});
  const Tensor logits = context.allocate(DType::f32, {1, kVocabulary});

  EXPECT_REFUSED(model.step(elsewhere, batch, cache, logits), "but the context is on");
  EXPECT_REFUSED(model.step(context, batch, foreign, logits), "another shape");
  EXPECT_REFUSED(model.step(context, batch, cache, context.allocate(DType::f32, {2, kVocabulary})),
                 "logits must be float32 [1, 101]");
  EXPECT_EQ(model.logits(context, {}).shape(), (Shape{0, kVocabulary}));
}

void expect_no_memory_after_prepare(const Model& model) {
  const Tokens tokens = random_tokens(150);
  const auto some = [&tokens](std::size_t count) { return std::span(tokens).first(count); };
  CountingContext counting(model.device());
  Context& context = counting.context;
  const Tensor logits = context.allocate(DType::f32, {150, kVocabulary});
  KvCache cache = model.make_cache({.tokens = 400, .sequences = 3});
  model.prepare(context, cache, {.tokens = 150, .logits = LogitRows::all});
  const int prepared = counting.allocations;

  const auto run = [&](const Batch& batch, std::int64_t rows) {
    model.step(context, batch, cache, logits.slice(0, 0, rows));
  };
  run({.sequences = {{0, some(1)}}}, 1);
  run({.sequences = {{0, some(150)}}, .logits = LogitRows::all}, 150);
  run({.sequences = {{0, some(100)}, {1, some(1)}, {2, some(49)}}}, 3);
  run({.sequences = {{0, some(1)}, {1, some(1)}, {2, some(1)}}}, 3);
  run({.sequences = {{1, some(7)}, {2, some(17)}}}, 2);
  context.synchronize();
  EXPECT_GT(prepared, 1);
  EXPECT_EQ(counting.allocations, prepared);
}

TEST_P(Step, TakesNoMemoryAfterPrepare) {
  for (const std::string_view scheme : Scheme::names()) {
    SCOPED_TRACE(scheme);
    expect_no_memory_after_prepare(
        TinyCheckpoint::llama().load({.device = GetParam(), .scheme = Scheme::named(scheme)}));
  }
}

TEST_P(Step, LatentAttentionAndExpertsTakeNoMemoryAfterPrepare) {
  for (const std::string_view scheme : {"none", "w8a8-fp8"}) {
    SCOPED_TRACE(scheme);
    expect_no_memory_after_prepare(
        TinyCheckpoint::deepseek().load({.device = GetParam(), .scheme = Scheme::named(scheme)}));
  }
}

TEST_P(Step, APromptOf80000TokensTakesNoMemoryAfterPrepare) {
  if (GetParam().is_host()) {
    GTEST_SKIP() << "too slow on the host, where test_peak_memory.py measures a smaller model";
  }
  constexpr std::int64_t kTokens = 80'000;
  TinyCheckpoint checkpoint = TinyCheckpoint::windowed();
  checkpoint.config["max_position_embeddings"] = concat(kTokens);
  const Model model = checkpoint.load({.device = GetParam()});
  const Tokens tokens = random_tokens(kTokens);
  CountingContext counting(GetParam());
  Context& context = counting.context;
  const Tensor logits = context.allocate(DType::f32, {1, kVocabulary});
  KvCache cache = model.make_cache({.tokens = kTokens});
  model.prepare(context, cache, {.tokens = kTokens});
  const int prepared = counting.allocations;

  model.step(context, {.sequences = {{0, tokens}}}, cache, logits);
  context.synchronize();
  EXPECT_EQ(counting.allocations, prepared);
  EXPECT_EQ(cache.length(0), kTokens);
  const auto is_finite = [](float logit) { return std::isfinite(logit); };
  EXPECT_TRUE(std::ranges::all_of(values_of(transfer(logits, Device::cpu())), is_finite));
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Step);

}  // namespace
}  // namespace narrowgauge::test
