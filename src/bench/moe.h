#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "narrowgauge/context.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge::bench {

/// One mixture of SwiGLU experts in one scheme, at several token counts.
struct MoeCase {
  Scheme scheme;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  std::int64_t hidden_size = 0;
  std::int64_t inner_size = 0;
  std::vector<std::int64_t> tokens;
  /// Of the input, the output and the router, and of the experts if the scheme leaves them alone.
  DType dtype = DType::bf16;
  Math math = Math::exact;

  /// How many experts so many tokens are expected to use, if their routes are uniform.
  [[nodiscard]] double experts_in_use(std::int64_t token_count) const;

  /// `cold_copies`, of the whole layer.
  [[nodiscard]] std::int64_t cold_layers(std::int64_t token_count, std::int64_t expert_bytes,
                                         Device device) const;
};

struct MoeTiming {
  std::int64_t tokens = 0;
  double seconds = 0;
  /// The floor: reading the weights of the experts in use.
  double read_seconds = 0;
  std::string up_kernel = {};
  std::string down_kernel = {};
};

/// Compiles the experts' kernels of all the cases in parallel, which `time_moe` would do in turn.
void prepare_moe(Context& context, const std::vector<MoeCase>& cases);

/// Times the whole layer, with a random router, on other random tokens in each call.
[[nodiscard]] std::vector<MoeTiming> time_moe(Context& context, const MoeCase& moe);

}  // namespace narrowgauge::bench
