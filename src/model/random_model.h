#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "narrowgauge/model.h"

// Models of well-known shapes with made-up bf16 weights, so that a benchmark needs no download.
namespace narrowgauge {

/// "llama-3.1-8b", "llama-3.2-1b", "smollm2-135m" and others.
[[nodiscard]] std::vector<std::string_view> random_model_names();

/// Blocks of one kind have the same values, as do their experts, each in memory of its own. It has
/// no stop tokens.
[[nodiscard]] Model make_random_model(std::string_view name, const LoadOptions& options = {},
                                      std::uint64_t seed = 0);

/// What `make_random_model` would make.
[[nodiscard]] ModelDescription describe_random_model(std::string_view name,
                                                     const LoadOptions& options = {});

/// Normal bf16 values of variance 1 / columns, so that a product keeps its input's magnitude.
[[nodiscard]] Tensor random_matrix(std::int64_t rows, std::int64_t columns, std::uint64_t seed);

}  // namespace narrowgauge
