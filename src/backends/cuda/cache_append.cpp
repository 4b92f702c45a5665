#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/cache_append_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/scaling.h"

namespace narrowgauge::cuda {
namespace {

using device::CacheAppendParams;
using device::PartParams;
using Parts = CacheAppend::Parts;

bool has_norm_over(const CacheAppend::Problem& problem, HeadNorm::Span span) {
  return problem.norm && problem.norm->span == span;
}

/// How threads share a token; see `CacheAppendParams`.
struct Teams {
  std::int64_t threads = 0;
  /// Zero unless a team combines its channels.
  std::int64_t warps = 0;
  std::int64_t block_threads = 256;

  explicit Teams(const CacheAppend::Problem& problem) : threads(ceil_div(problem.heads.size, 2)) {
    const bool normalizes_heads =
        problem.norm && !has_norm_over(problem, HeadNorm::Span::all_heads);
    if (normalizes_heads || problem.cache.token_scales) {
      warps =
          static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(ceil_div(threads, kWarpLanes)));
      threads = warps * kWarpLanes;
      block_threads = std::max(block_threads, threads);
    }
  }

  /// The number of the first team past a part's.
  static int after(const PartParams& part) {
    return part.first_team +
           static_cast<int>(ceil_div(part.heads, CacheAppendParams::kThreadHeads));
  }
};

device::RotationParams rotation_params(const CacheAppend::Problem& problem,
                                       const CacheAppend::Operands& operands) {
  const Rotation& rotation = problem.rotation;
  const Rotation::Extension extension = rotation.extension.value_or(Rotation::Extension{});
  return {
      .frequencies = operands.rotation.frequencies,
      .pair_axes = operands.rotation.pair_axes,
      .positions = operands.batch.positions,
      .lengths = operands.batch.lengths,
      .tokens = static_cast<int>(problem.tokens),
      .first_channel = static_cast<int>(rotation.first_channel),
      .pairs = static_cast<int>(rotation.pairs()),
      .distance = static_cast<int>(rotation.distance()),
      .amplitude = rotation.amplitude,
      .original_length = static_cast<int>(extension.original_length),
      .growth = extension.growth,
  };
}

PartParams query_part(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands) {
  const Heads& heads = problem.heads;
  return {
      .source = strided_rows(operands.queries),
      .destination = strided_rows(operands.prepared_queries),
      .head_stride = heads.size,
      .weight = operands.query_norm.weight,
      .bias = operands.query_norm.bias,
      .heads = problem.parts == Parts::keys_and_values ? 0 : static_cast<int>(heads.query),
      .size = static_cast<int>(heads.size),
  };
}

/// The keys or the values.
struct CachedPart {
  Matrix source;
  std::int64_t size = 0;
  std::byte* pages = nullptr;
  float* scales = nullptr;
  HeadNormTables norm = {};
};

PartParams cached_part(const CacheAppend::Problem& problem, const CachedPart& part,
                       const PartParams& previous) {
  const bool is_stored = problem.parts != Parts::queries && part.size > 0;
  return {
      .source = strided_rows(part.source),
      .destination = {.data = part.pages,
                      .row_bytes = bytes_of(problem.cache.element(problem.dtype), part.size)},
      .head_stride = problem.cache.page_tokens * part.size,
      .weight = part.norm.weight,
      .bias = part.norm.bias,
      .scales = part.scales,
      .heads = is_stored ? static_cast<int>(problem.heads.key_value) : 0,
      .size = static_cast<int>(part.size),
      .first_team = Teams::after(previous),
  };
}

class RotateAndStoreKernel final : public Kernel<CacheAppend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.rotate_and_store"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const PartParams queries = query_part(problem, operands);
    const PartParams keys = cached_part(problem,
                                        {.source = operands.keys,
                                         .size = problem.heads.size,
                                         .pages = operands.cache.keys,
                                         .scales = operands.cache.key_scales,
                                         .norm = operands.key_norm},
                                        queries);
    const PartParams values =
        cached_part(problem,
                    {.source = operands.values,
                     .size = problem.cache.latent ? 0 : problem.heads.value_size(),
                     .pages = operands.cache.values,
                     .scales = operands.cache.value_scales},
                    keys);

    const Teams teams(problem);
    const std::int64_t runs = ceil_div(Teams::after(values) * teams.threads, teams.block_threads);
    const CacheAppendParams params = {
        .parts = {queries, keys, values},
        .batch = paged_batch(problem, operands),
        .sequence_of = operands.batch.sequence_of,
        .rotation = rotation_params(problem, operands),
        .epsilon = problem.norm.value_or(HeadNorm{}).epsilon,
        .clip = problem.clip.value_or(0),
        .team_threads = static_cast<int>(teams.threads),
        .runs = static_cast<int>(runs),
    };
    const Grid grid = {.x = problem.tokens,
                       .y = has_norm_over(problem, HeadNorm::Span::all_heads) ? 1 : runs};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    const Rotation& rotation = problem.rotation;
    const Teams teams(problem);
    return {
        .header = "cache_append.cuh",
        .kernel = "AppendToCache",
        .constants = {
            {"Element", problem.dtype},
            {"kThreads", teams.block_threads},
            {"kTeamWarps", teams.warps},
            flag("kClips", problem.clip.has_value()),
            flag("kNormalizes", problem.norm.has_value()),
            flag("kCentres", problem.norm && problem.norm->kind == NormKind::layer),
            flag("kDistinctHeads", problem.norm && !has_norm_over(problem, HeadNorm::Span::head)),
            flag("kNormSpansHeads", has_norm_over(problem, HeadNorm::Span::all_heads)),
            flag("kPairsHalves", rotation.distance() == rotation.pairs()),
            flag("kSeveralAxes", rotation.axes > 1),
            flag("kExtendsRotation", rotation.extension.has_value()),
            flag("kCaches", problem.parts != Parts::queries),
            type_or_absent("Code", problem.cache.codes),
            flag("kTokenScales", problem.cache.token_scales),
        }};
  }
};

}  // namespace

KernelList<CacheAppend> cache_append_kernels() {
  static const RotateAndStoreKernel kRotateAndStore;
  static const std::array<const Kernel<CacheAppend>*, 1> kKernels = {&kRotateAndStore};
  return kKernels;
}

}  // namespace narrowgauge::cuda
