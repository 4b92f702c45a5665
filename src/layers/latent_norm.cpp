#include "layers/latent_norm.h"

namespace narrowgauge {

LatentNorm::LatentNorm(const Description& description, Device device)
    : norm_({.norm = {.epsilon = description.epsilon},
             .columns = description.rank,
             .tensors = {description.weight}},
            "latent attention: a compression's norm", device),
      rank_(description.rank),
      following_(description.following) {}

void LatentNorm::forward(Context& context, const Activations& input, const Matrix& output) const {
  norm_.forward(context, input, output);
  if (following_ > 0) {
    rest(input.rows, input.dtype)
        .run(context, from_column(input.values, rank_, input.dtype), nullptr,
             from_column(output, rank_, input.dtype));
  }
}

void LatentNorm::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  preparation.add<Prologue>(norm_.problem(rows, dtype));
  if (following_ > 0) {
    preparation.add<Prologue>(rest(rows, dtype).problem(/*gathered=*/false));
  }
}

}  // namespace narrowgauge
