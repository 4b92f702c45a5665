#include "model/build.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>
#include <utility>

#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// Sets the calling thread's OpenMP team size while it lives; 0 leaves it alone.
class ScopedThreads {
 public:
  explicit ScopedThreads(int threads) { omp_set_num_threads(threads > 0 ? threads : previous_); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

/// Rounds a matrix to a scheme, or to a float type if the scheme leaves weights unquantized.
QuantizedWeight read_matrix(const TensorRequest& request, const Scheme& scheme, DType element,
                            const WeightSource& source) {
  Tensor values = source.read(request);
  if (!scheme.weights && values.dtype() != element) {
    values = convert(values, element);
  }
  try {
    return quantize(values, scheme);
  } catch (const InvalidArgument& error) {
    // Scheme, type and shape are known to be good, so the values are at fault.
    throw CheckpointError(concat(source.locate(request.name), ": ", error.what()));
  }
}

/// As dense fp32.
Tensor read_vector(const TensorRequest& request, const WeightSource& source) {
  Tensor vector = convert(source.read(request), DType::f32);
  const std::span values(static_cast<const float*>(vector.data()), vector.elements());
  require<CheckpointError>(
      std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
      source.locate(request.name), " has values that are not finite");
  return vector;
}

QuantizedWeight read_weight(const ProjectionPlan& plan, const WeightSource& source) {
  std::vector<QuantizedWeight> parts;
  parts.reserve(plan.weights.size());
  for (const TensorRequest& request : plan.weights) {
    parts.push_back(read_matrix(request, plan.spec.scheme, plan.spec.element, source));
  }
  if (parts.size() == 1) {
    return parts[0];
  }
  return plan.epilogue.gated ? interleave(parts[0], parts[1]) : join(parts);
}

/// The parts' biases, in the order of the merged weight's rows.
Tensor read_bias(const ProjectionPlan& plan, const WeightSource& source) {
  Tensor bias = Tensor::allocate(DType::f32, {plan.spec.n});
  auto* merged = static_cast<float*>(bias.data());
  const std::int64_t stride = plan.epilogue.gated ? 2 : 1;
  std::int64_t first = 0;
  for (const TensorRequest& request : plan.biases) {
    const Tensor part = read_vector(request, source);
    for (std::int64_t row = 0; row < part.elements(); ++row) {
      merged[first + row * stride] = static_cast<const float*>(part.data())[row];
    }
    first += plan.epilogue.gated ? 1 : part.elements();
  }
  return bias;
}

NormWeights read_norm(const NormPlan& plan, const WeightSource& source) {
  NormWeights weights = {.norm = plan.norm, .weight = read_vector(plan.weight, source)};
  if (plan.bias) {
    weights.bias = read_vector(*plan.bias, source);
  }
  return weights;
}

Projection build_projection(const ProjectionPlan& plan, const WeightSource& source, Device device) {
  ProjectionOptions options = {.epilogue = plan.epilogue, .math = plan.math};
  if (plan.norm) {
    options.norm = read_norm(*plan.norm, source);
  }
  if (!plan.biases.empty()) {
    options.bias = read_bias(plan, source);
  }
  return {read_weight(plan, source), device, options};
}

EmbeddingTables build_embedding(const EmbeddingPlan& plan, const WeightSource& source,
                                Device device) {
  const auto build = [&](const TensorRequest& table) {
    return upload(read_matrix(table, Scheme{}, plan.dtype, source).codes(), device);
  };
  EmbeddingTables tables = {.tokens = build(plan.tokens)};
  if (plan.positions) {
    tables.positions = build(*plan.positions);
  }
  return tables;
}

std::vector<std::size_t> distinct_blocks(const std::vector<BlockPlan>& blocks) {
  std::vector<std::size_t> distinct;
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const auto has_same_formats = [&](std::size_t other) {
      return std::ranges::equal(blocks[index].projections(), blocks[other].projections(), {},
                                &ProjectionPlan::spec, &ProjectionPlan::spec);
    };
    if (std::ranges::none_of(distinct, has_same_formats)) {
      distinct.push_back(index);
    }
  }
  return distinct;
}

}  // namespace

DecoderBlock build_block(const BlockPlan& plan, const WeightSource& source, Device device) {
  const auto build = [&](const ProjectionPlan& projection) {
    return build_projection(projection, source, device);
  };
  return {
      .attention = {build(plan.qkv), build(plan.output), plan.attention},
      .mlp = {build(plan.up), build(plan.down)},
  };
}

Model build_model(const DecoderPlan& plan, const WeightSource& source, const LoadOptions& options) {
  // Finds out that the device is absent before any work is done for it.
  std::ignore = runtime_of(plan.device);
  const ScopedThreads threads(options.threads);
  const std::int64_t parts = std::ssize(plan.blocks) + 2;
  std::int64_t built = 0;
  const auto report_part = [&] {
    if (options.progress) {
      options.progress(++built, parts);
    }
  };

  // The largest tensors go first, so that their temporary copies do not add to the peak.
  Projection head = build_projection(plan.head, source, plan.device);
  report_part();
  EmbeddingTables embedding = build_embedding(plan.embedding, source, plan.device);
  report_part();

  std::vector<DecoderBlock> blocks;
  for (const BlockPlan& block : plan.blocks) {
    if (source.repeats_blocks() && !blocks.empty()) {
      blocks.push_back({blocks[0].attention.clone(), blocks[0].mlp.clone()});
    } else {
      blocks.push_back(build_block(block, source, plan.device));
    }
    report_part();
  }

  return Model(std::make_shared<const Model::Impl>(Model::Impl{
      .description = describe(plan),
      .cache_layout = plan.cache_layout(),
      .embedding = std::move(embedding),
      .blocks = std::move(blocks),
      .distinct_blocks = distinct_blocks(plan.blocks),
      .head = std::move(head),
  }));
}

}  // namespace narrowgauge
