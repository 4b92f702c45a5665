#pragma once

#include "ops/attention.h"
#include "ops/kernel.h"

namespace narrowgauge::cuda {

/// Hopper's kernel for latent caches.
[[nodiscard]] const Kernel<Attend>& latent_attention_kernel();

}  // namespace narrowgauge::cuda
