#pragma once

#include "backends/cpu/simd/vectors.h"
#include "ops/blocks.h"

// The block operations a row at a time, on the calling thread, for the prologue to end with.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Zeroes swizzled scales, for the sake of their padding. It comes before any row is quantized.
void clear_swizzled_scales(const BlockView& view, void* scales);

/// Leaves `operands.outer_scale` alone.
void quantize_block_row(const BlockQuantize::Problem& problem,
                        const BlockQuantize::Operands& operands, std::int64_t row);

void dequantize_block_row(const BlockView& view, const BlockDequantize::Operands& operands,
                          std::int64_t row);

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
