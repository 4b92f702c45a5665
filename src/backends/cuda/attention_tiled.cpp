#include "backends/cuda/attention_tiled.h"

#include <limits>
#include <utility>

#include "backends/cuda/attention_variant.h"
#include "backends/cuda/splitting.h"

namespace narrowgauge::cuda {
namespace {

using device::LineUse;

/// A grid that takes more rounds than this is given up for the line. Its blocks would each have to
/// look at the whole batch.
constexpr std::int64_t kMaxRounds = 2;

/// Leaves the choice to the device, unless the host can make it.
device::LineParams plan_line(const Attend::Problem& problem, const BlockPlan& block,
                             const Hardware& hardware, const Grid& grid) {
  const int blocks = block.resident_blocks.value() * hardware.processors;
  const LineUse use = grid.x * grid.y > kMaxRounds * blocks ? LineUse::always
                      : problem.batch.sequences == 1        ? LineUse::never
                                                            : LineUse::if_faster;
  const std::int64_t rows = problem.batch.max_new_tokens * problem.heads.group();
  return {
      .use = use, .blocks = blocks, .sequence_tiles = static_cast<int>(ceil_div(rows, block.rows))};
}

}  // namespace

Refusal tensor_core_refusal(const Attend::Problem& problem) {
  if (problem.dtype == DType::f32) {
    return "needs float16 or bfloat16";
  }
  if (problem.heads.size % 16 != 0 || problem.heads.value_size() % 16 != 0) {
    return "needs keys and values whose sizes are multiples of 16";
  }
  return std::nullopt;
}

void map_cache(const CacheRows& rows, int box_keys, Device device, device::TensorMap& map) {
  // Only the page table says which rows exist.
  encode_tensor_map({.matrix = {.data = static_cast<std::byte*>(rows.data),
                                .row_bytes = rows.stride * rows.element_bytes},
                     .rows = std::numeric_limits<std::int32_t>::max(),
                     .column_bytes = rows.size * rows.element_bytes,
                     .box_rows = box_keys},
                    device, &map);
}

std::int64_t TiledKernel::scratch_bytes(const Problem& problem, const Hardware& hardware) const {
  const BlockPlan block = plan(problem, hardware);
  const std::int64_t parts = max_split_blocks(hardware) * block.resident_blocks.value_or(1);
  return bytes_of(DType::f32, parts * block.rows * device::partial_row_floats(block.channels));
}

std::vector<Program> TiledKernel::programs(const Problem& problem, const Hardware& hardware) const {
  return {as_variant(plan(problem, hardware).program, problem)};
}

void TiledKernel::run(const Problem& problem, const Operands& operands,
                      const Execution& execution) const {
  BlockPlan block = plan(problem, execution.hardware);
  block.program = as_variant(std::move(block.program), problem);
  const BatchShape& batch = problem.batch;
  const std::int64_t group = problem.heads.group();
  const bool one_tile_each = batch.max_new_tokens * group <= block.rows;
  const std::int64_t row_tiles =
      batch.sequences + (one_tile_each ? 0 : batch.tokens * group / block.rows);

  device::AttentionParams params = attention_params(problem, operands, execution);
  params.row_tiles = static_cast<int>(row_tiles);
  params.min_split_keys = block.min_split_keys;

  const std::int64_t tiles = row_tiles * problem.heads.key_value;
  Grid grid = {.x = tiles,
               .y = splits_to_fill(execution.hardware, ceil_div(tiles, block.busy_blocks),
                                   problem.max_seen_keys() / block.min_split_keys)};
  if (block.resident_blocks) {
    params.line = plan_line(problem, block, execution.hardware, grid);
    if (params.line.use == LineUse::always) {
      grid = {.x = params.line.blocks};
    }
  }
  start(problem, block, {.grid = grid, .shared_bytes = block.shared_bytes}, params, execution);
}

}  // namespace narrowgauge::cuda
