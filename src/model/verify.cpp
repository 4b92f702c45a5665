#include "model/verify.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <random>
#include <span>
#include <utility>

#include "core/check.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "model/adapter_plan.h"
#include "model/block_builder.h"
#include "model/build.h"
#include "model/module_builder.h"
#include "model/pass.h"

// No fixed tolerance suits every layer: a sharp softmax magnifies a rounding, and a last bit can
// tip a quantized activation to the next code. So the reference also runs on an input with noise of
// the size of a sound kernel's roundings, and a layer may differ by a few times what that changes.
// A token that gets other experts changes by far more, so such tokens are set apart.
namespace narrowgauge {
namespace {

/// A layer rounds in several places, and the noise stands for one.
constexpr double kMargin = 4;

/// Rows of logits are long, so the head is checked on no more tokens than these.
constexpr std::int64_t kHeadTokens = 32;

/// As coarse as the sums of FP8 tensor cores, and enough to tip some codes of every token.
constexpr double kQuantizedNoise = 0x1p-10;

/// That of an fp32 sum of 2^14 terms.
constexpr double kUnquantizedNoise = 0x1p-17;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The largest relative error of one rounding.
double unit_roundoff(DType dtype) {
  if (dtype == DType::f32) {
    return 0x1p-24;
  }
  return dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

/// The relative error that sound kernels may bring into a product, beyond that of the types.
double noise_level(const Scheme& scheme, Math math) {
  if (scheme.weights && math == Math::fast) {
    // The shortcuts round weights to e4m3, or unquantized activations to int8.
    return 0x1p-5;
  }
  return scheme.activations ? kQuantizedNoise : kUnquantizedNoise;
}

double noise_level(DType dtype, const std::vector<const ProjectionPlan*>& projections) {
  double level = unit_roundoff(dtype);
  for (const ProjectionPlan* projection : projections) {
    for (const ProductPlan& product : projection->products) {
      level = std::max(level, noise_level(product.spec.scheme, projection->math));
    }
  }
  return level;
}

std::span<float> values_of(const Tensor& dense) {
  return {static_cast<float*>(dense.data()), static_cast<std::size_t>(dense.elements())};
}

/// Moves every value up or down by `level` of itself.
Tensor with_noise(const Tensor& input, double level, DType dtype) {
  Tensor noisy = convert(input, DType::f32);
  std::mt19937_64 signs;
  for (float& value : values_of(noisy)) {
    const double factor = signs() % 2 == 0 ? 1 + level : 1 - level;
    const float moved = round_to(dtype, static_cast<float>(value * factor));
    value = std::isfinite(moved) ? moved : value;
  }
  return noisy;
}

/// What a layer made of some tokens, as dense fp32 rows on the host.
struct Outcome {
  Tensor output;
  /// What the output was rounded to.
  DType dtype = DType::f32;
  /// The input, if the layer adds to it.
  std::optional<Tensor> residual = {};
  /// Each token's experts, in ascending order, if the layer has any.
  std::vector<Indices> routes = {};

  [[nodiscard]] bool routes_like(const Outcome& other, std::int64_t token) const {
    return routes.empty() || routes[token] == other.routes[token];
  }

  [[nodiscard]] double added(std::int64_t index) const {
    return double{values_of(output)[index]} - (residual ? values_of(*residual)[index] : 0);
  }

  [[nodiscard]] bool is_finite() const {
    return std::ranges::all_of(values_of(output), [](float value) { return std::isfinite(value); });
  }
};

/// The last place of each output is forgiven, as the input may dwarf what a layer adds to it.
std::vector<double> errors_by_token(const Outcome& actual, const Outcome& expected) {
  const std::int64_t columns = columns_of(expected.output);
  const std::span outputs = values_of(expected.output);
  std::vector<double> errors;
  for (std::int64_t first = 0; first < std::ssize(outputs); first += columns) {
    double differences = 0;
    double squares = 0;
    for (std::int64_t index = first; index < first + columns; ++index) {
      const double last_place = 2 * unit_roundoff(expected.dtype) * std::abs(outputs[index]);
      const double excess = std::abs(actual.added(index) - expected.added(index)) - last_place;
      differences += excess < 0 ? 0 : excess * excess;
      squares += expected.added(index) * expected.added(index);
    }
    const double error = differences == 0 ? 0 : std::sqrt(differences / squares);
    errors.push_back(std::isnan(error) ? kInfinity : error);
  }
  return errors;
}

/// Of the tokens that the noise leaves with their experts.
std::vector<double> tolerances_by_token(const Outcome& disturbed, const Outcome& expected,
                                        double noise) {
  const std::vector<double> errors = errors_by_token(disturbed, expected);
  std::vector<double> tolerances;
  for (std::int64_t token = 0; token < std::ssize(errors); ++token) {
    if (disturbed.routes_like(expected, token)) {
      // The noise may have made it overflow.
      const double error = std::isfinite(errors[token]) ? errors[token] : 0;
      tolerances.push_back(kMargin * std::max(noise, error));
    }
  }
  return tolerances.empty() ? std::vector{kMargin * noise} : tolerances;
}

double median_of(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

struct CachedAttention {
  const BlockAttention& layer;
  const CacheLayer& cache;
};

/// Runs single layers of a model on one device.
class LayerRunner {
 public:
  LayerRunner(const Model& model, Device device, int threads, std::span<const std::int32_t> tokens)
      : model_(model.description()), context_(device, {.threads = threads}), tokens_(tokens) {}

  [[nodiscard]] Outcome embed(const EmbeddingTables& embedding) {
    const Tensor output = Tensor::allocate(DType::f32, {std::ssize(tokens_), model_.hidden_size});
    in_steps(std::ssize(tokens_), [&](const Pass& pass, std::int64_t first) {
      pass.embed(embedding);
      pass.read_hidden(rows_for(pass, output, first));
    });
    return {.output = output, .dtype = model_.dtype};
  }

  [[nodiscard]] Outcome run(const CachedAttention& attention, const Tensor& input) {
    return add_to(
        input, [&](const Pass& pass) { pass.run(attention.layer, 0); }, attention.cache);
  }

  [[nodiscard]] Outcome run(const BlockMlp& mlp, const Tensor& input) {
    const auto* mixture = std::get_if<RoutedMlp>(&mlp);
    if (mixture == nullptr) {
      return add_to(input, [&](const Pass& pass) { pass.run(mlp); });
    }
    std::vector<Indices> routes;
    Outcome outcome = add_to(input, [&](const Pass& pass) {
      const Tensor ids = pass.run_and_read_routes(*mixture);
      for (std::int64_t token = 0; token < pass.tokens(); ++token) {
        std::ranges::sort(routes.emplace_back(indices_in(ids.slice(0, token, token + 1))));
      }
    });
    outcome.routes = std::move(routes);
    return outcome;
  }

  [[nodiscard]] Outcome run(const AdaptedProjection& head, const Tensor& input) {
    const Shape shape = {rows_of(input), model_.vocabulary};
    const Tensor logits = context_.allocate(DType::f32, shape);
    in_steps(rows_of(input), [&](const Pass& pass, std::int64_t first) {
      pass.write_hidden(rows_for(pass, input, first));
      const Matrix rows = as_matrix(rows_for(pass, logits, first), "the logits");
      pass.run_head(head, LogitRows::all, rows);
    });
    const Tensor output = Tensor::allocate(DType::f32, shape);
    context_.copy(logits, output);
    return {.output = output};
  }

 private:
  static Tensor rows_for(const Pass& pass, const Tensor& matrix, std::int64_t first) {
    return matrix.slice(0, first, first + pass.tokens());
  }

  Outcome add_to(const Tensor& input, const std::function<void(const Pass&)>& layer,
                 const CacheLayer& cached = {}) {
    const Tensor output = Tensor::allocate(DType::f32, input.shape());
    const auto visit = [&](const Pass& pass, std::int64_t first) {
      pass.write_hidden(rows_for(pass, input, first));
      layer(pass);
      pass.read_hidden(rows_for(pass, output, first));
    };
    in_steps(rows_of(input), visit, cached);
    return {.output = output, .dtype = model_.dtype, .residual = input};
  }

  /// A prompt, then four tokens and then one, as each gets other kernels. No device splits a step,
  /// which would change a scale that all its tokens share.
  void in_steps(std::int64_t count, const std::function<void(const Pass&, std::int64_t)>& visit,
                const CacheLayer& cached = {}) {
    KvCache cache(context_.device(), model_.dtype, {cached}, {.tokens = count});
    for (const std::int64_t end : {count - 5, count - 1, count}) {
      while (cache.length(0) < end) {
        const std::int64_t first = cache.length(0);
        const std::int64_t size = std::min(end - first, chunk_tokens(Device::reference()));
        const Batch batch = {
            .sequences = {{.tokens = tokens_.subspan(first, size), .planned_length = count}}};
        Pass::for_each(model_, context_, batch, cache.impl(),
                       [&](const Pass& pass) { visit(pass, first); });
      }
    }
    context_.synchronize();
  }

  const ModelDescription& model_;
  Context context_;
  std::span<const std::int32_t> tokens_;
};

/// Each layer gets the reference's result of the one before, so that one fault shows in one place.
class Verifier {
 public:
  Verifier(const Model& model, int threads, std::span<const std::int32_t> tokens)
      : tested_(model, model.device(), threads, tokens),
        reference_(model, Device::reference(), threads, tokens),
        dtype_(model.description().dtype) {}

  [[nodiscard]] const std::vector<LayerCheck>& checks() const { return checks_; }
  [[nodiscard]] bool can_go_on() const { return checks_.back().reference_is_finite; }

  /// It is defined to the bit.
  [[nodiscard]] Tensor check(const EmbeddingTables& tested, const EmbeddingTables& reference) {
    const Outcome expected = reference_.embed(reference);
    record("embedding", errors_by_token(tested_.embed(tested), expected), expected, {0});
    return expected.output;
  }

  template <class Layer>
  struct Twins {
    const Layer& tested;
    const Layer& reference;
  };

  template <class Layer>
  Tensor check(const std::string& name, Twins<Layer> layer, const Tensor& input, double noise) {
    if (!can_go_on()) {
      return input;
    }
    const Outcome expected = reference_.run(layer.reference, input);
    const Outcome disturbed = reference_.run(layer.reference, with_noise(input, noise, dtype_));
    const Outcome actual = tested_.run(layer.tested, input);
    std::vector<double> errors = errors_by_token(actual, expected);
    if (actual.routes != expected.routes) {
      for (const std::int64_t token : near_ties(layer.reference, input, expected)) {
        const bool is_excused =
            !actual.routes_like(expected, token) && std::isfinite(errors[token]);
        errors[token] = is_excused ? 0 : errors[token];
      }
    }
    record(name, errors, expected, tolerances_by_token(disturbed, expected, noise));
    return expected.output;
  }

 private:
  /// The tokens whose experts change if the input moves, one way or the other, by a few roundings.
  template <class Layer>
  [[nodiscard]] Indices near_ties(const Layer& reference, const Tensor& input,
                                  const Outcome& expected) {
    const double noise = kMargin * std::max(unit_roundoff(dtype_), kUnquantizedNoise);
    const Outcome one_way = reference_.run(reference, with_noise(input, noise, dtype_));
    const Outcome other_way = reference_.run(reference, with_noise(input, -noise, dtype_));
    Indices tokens;
    for (std::int64_t token = 0; token < rows_of(input); ++token) {
      if (!one_way.routes_like(expected, token) || !other_way.routes_like(expected, token)) {
        tokens.push_back(token);
      }
    }
    return tokens;
  }

  void record(std::string name, const std::vector<double>& errors, const Outcome& expected,
              const std::vector<double>& tolerances) {
    const auto worst = std::ranges::max_element(errors);
    checks_.push_back({.name = std::move(name),
                       .median = {.error = median_of(errors), .tolerance = median_of(tolerances)},
                       .worst = {.error = *worst, .tolerance = std::ranges::max(tolerances)},
                       .worst_token = worst - errors.begin(),
                       .reference_is_finite = expected.is_finite()});
  }

  LayerRunner tested_;
  LayerRunner reference_;
  DType dtype_;
  std::vector<LayerCheck> checks_;
};

std::vector<std::int32_t> random_tokens(std::int64_t count, std::int64_t vocabulary) {
  std::mt19937_64 engine;
  std::vector<std::int32_t> tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<std::int32_t>(engine() % vocabulary); });
  return tokens;
}

std::vector<LayerCheck> verify_layers(const Model& model, const DecoderPlan& plan,
                                      const WeightSource& source, const LoadOptions& options,
                                      std::span<const std::int32_t> tokens) {
  const Device device = Device::reference();
  const Model::Impl& tested = model.impl();
  Verifier verifier(model, options.threads, tokens);
  Tensor hidden = verifier.check(tested.embedding, build_embedding(plan, device));

  const std::int64_t blocks = std::ssize(plan.blocks);
  for (std::int64_t index = 0; index < blocks && verifier.can_go_on(); ++index) {
    const BlockPlan& block = plan.blocks[index];
    const DecoderBlock reference = build_block(block, source, device);
    const CachedAttention tested_attention = {tested.blocks[index].attention, block.cache};
    const CachedAttention reference_attention = {reference.attention, block.cache};
    const double noise = std::max(noise_level(plan.dtype, block.attention.projections()),
                                  block.cache.codes ? kQuantizedNoise : 0);
    hidden =
        verifier.check<CachedAttention>(concat("block ", index, " attention"),
                                        {tested_attention, reference_attention}, hidden, noise);
    hidden = verifier.check<BlockMlp>(concat("block ", index, " mlp"),
                                      {tested.blocks[index].mlp, reference.mlp}, hidden,
                                      noise_level(plan.dtype, block.mlp_projections()));
    if (options.progress) {
      options.progress(index + 1, blocks);
    }
  }
  verifier.check<AdaptedProjection>("head",
                                    {tested.head, build_projection(plan.head, source, device)},
                                    hidden.slice(0, 0, std::min(rows_of(hidden), kHeadTokens)),
                                    noise_level(plan.dtype, {&plan.head}));
  return verifier.checks();
}

}  // namespace

std::vector<LayerCheck> verify_model(const Model& model, const std::filesystem::path& folder,
                                     const LoadOptions& options, std::int64_t tokens) {
  const ModelDescription& description = model.description();
  require(tokens >= 1 && tokens <= description.max_context,
          "verify: tokens must be from 1 to the model's context of ", description.max_context,
          ", but is ", tokens);
  require(!is_split(model.impl().parallel),
          "verify: needs the whole model, but it is split among ranks");
  const DecoderConfig config = read_decoder_config(read_config(folder));
  const Checkpoint source = open_checkpoint(folder, config, options);
  // Planned for the model's own device, so that both have the same types of weights.
  const DecoderPlan plan = plan_for_device(config, source, options, model.device());
  require(std::ranges::equal(plan.blocks, description.cache_layers, {}, &BlockPlan::cache) &&
              plan.dtype == description.dtype && config.heads.query == description.query_heads &&
              config.hidden_size == description.hidden_size &&
              config.vocabulary == description.vocabulary &&
              plan.max_context == description.max_context,
          "verify: the folder and the options describe a model of another shape or type");
  const ScopedThreads threads(options.threads);
  return verify_layers(model, plan, source, options, random_tokens(tokens, config.vocabulary));
}

}  // namespace narrowgauge
