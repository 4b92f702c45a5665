#include "model/generation/sampler.h"

#include "layers/dispatch.h"

namespace narrowgauge {

Sampler::Sampler(const Job& job, std::int64_t vocabulary, std::int64_t max_rows,
                 Preparation& preparation)
    : job_(job), vocabulary_(vocabulary), picked_(job.context.allocate(DType::i32, {max_rows})) {
  for (std::int64_t rows = 1; rows <= max_rows; ++rows) {
    preparation.add<Sampling>(problem(rows));
  }
}

std::vector<std::int32_t> Sampler::pick(const Tensor& logits, std::span<const Draws> draws) {
  const std::int64_t rows = logits.shape()[0];
  // Without noise, one launch serves every continuation.
  const Draws all = {.count = rows};
  std::int64_t row = 0;
  for (const Draws& part : job_.options.temperature == 0 ? std::span(&all, 1) : draws) {
    run<Sampling>(job_.context, problem(part.count),
                  {
                      .logits = as_matrix(logits.slice(0, row, row + part.count), "the logits"),
                      .seed = job_.options.seed,
                      .draw = static_cast<std::uint64_t>(part.first),
                      .tokens = static_cast<std::int32_t*>(picked_.data()) + row,
                  });
    row += part.count;
  }
  std::vector<std::int32_t> tokens(rows);
  job_.context.copy(picked_.slice(0, 0, rows), Tensor::view(tokens.data(), DType::i32, {rows}));
  return tokens;
}

Sampling::Problem Sampler::problem(std::int64_t rows) const {
  return {
      .rows = rows,
      .vocabulary = vocabulary_,
      .temperature = job_.options.temperature,
      .top_k = job_.options.top_k,
      .top_p = job_.options.top_p,
  };
}

}  // namespace narrowgauge
