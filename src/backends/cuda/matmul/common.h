#pragma once

#include <initializer_list>
#include <string_view>

#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/prologue.h"
#include "ops/kernel.h"
#include "ops/matmul.h"

// What the matmul kernels share on the host.
namespace narrowgauge::cuda {

/// The constants that describe the problem, followed by a kernel's own.
[[nodiscard]] std::vector<Program::Constant> matmul_constants(
    const Matmul::Problem& problem, std::initializer_list<Program::Constant> own);

[[nodiscard]] device::MatmulParams matmul_params(const Matmul::Problem& problem,
                                                 const Matmul::Operands& operands);

[[nodiscard]] Refusal size_refusal(const Matmul::Problem& problem);

/// Includes `size_refusal`.
[[nodiscard]] Refusal tensor_core_refusal(const Matmul::Problem& problem);

[[nodiscard]] const Kernel<Matmul>& few_rows_kernel();
[[nodiscard]] const Kernel<Matmul>& wgmma_kernel();
[[nodiscard]] const Kernel<Matmul>& mma_kernel();
[[nodiscard]] const Kernel<Matmul>& fma_kernel();

}  // namespace narrowgauge::cuda
