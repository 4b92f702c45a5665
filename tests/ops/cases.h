#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "layers/dispatch.h"
#include "narrowgauge/error.h"

// One table of cases per operation. Each case runs on every kernel that accepts it, on every device
// that is present, and is compared with the reference.
namespace narrowgauge::test {

/// How a matrix lies in memory. Whatever is between its rows holds NaN.
enum class Spacing : std::uint8_t {
  dense,
  padded,     ///< a gap after each row, and rows aligned to 16 bytes
  unaligned,  ///< aligned to one element and no more
  reversed,   ///< padded, with the last row first
};

/// What a prologue's problem leaves open about its operands.
struct PrologueVariation {
  enum class Sum : std::uint8_t { unwanted, apart, over_residual, over_input };

  bool norm_weight = true;
  bool norm_bias = false;
  bool given_on_device = false;
  Sum residual_sum = Sum::apart;
};

struct PrologueCase {
  using Op = Prologue;
  enum class Values : std::uint8_t {
    ordinary,
    far_from_zero,  ///< a mean of 1000 deviations, which ruins a one-pass variance
    special_rows,   ///< zeros, tiny, an outlier, NaN, ties, extremes, zero blocks, infinity
  };

  std::string name;
  Op::Problem problem;
  Spacing input = Spacing::dense;
  Spacing output = Spacing::padded;
  PrologueVariation variation = {};
  Values values = Values::ordinary;
};

struct QuantizeCase {
  using Op = BlockQuantize;

  std::string name;
  Op::Problem problem;
  Spacing spacing = Spacing::dense;
};

struct DequantizeCase {
  using Op = BlockDequantize;

  std::string name;
  Op::Problem problem;
  Spacing spacing = Spacing::dense;
  bool unscaled = false;
};

struct MatmulCase {
  using Op = Matmul;
  enum class Residual : std::uint8_t { none, apart, in_place };
  enum class Values : std::uint8_t {
    ordinary,
    tiny_weights,  ///< scales that are subnormal in fp16
    huge_inputs,   ///< far beyond fp16's range
    nan_row,       ///< one NaN in row 1
    lowest_codes,  ///< every code of both operands is -128
    zero_rows,     ///< every other token, and the first two channels
    tiny_scales,   ///< weights near 2^-90, against inputs near 2^80
    huge_scales,   ///< weights near 2^90
  };

  std::string name;
  Op::Problem problem;
  Spacing input = Spacing::dense;
  Spacing output = Spacing::dense;
  bool bias = false;
  bool norm_bias = false;
  Residual residual = Residual::none;
  /// Whether all tokens of an input that arrives quantized have the same scales.
  bool shares_scales = false;
  Values values = Values::ordinary;
  /// How many rows each expert has. Any that are left over are unused.
  std::vector<std::int32_t> expert_rows = {};
  /// Whether the ranges leave out some of each expert's first and last rows.
  bool narrowed = false;
};

struct RouteCase {
  using Op = Route;
  enum class Values : std::uint8_t {
    ordinary,
    one_expert,  ///< the last is every token's first choice, or its only one if ids are given
    ties,        ///< whole numbers
    close,       ///< so near each other that the sparse mixer keeps several
    far_apart,   ///< most of a softmax underflows
    non_finite,  ///< NaN or infinities in every other token; tokens 0, 2 and 4 hold nothing else
    unused,      ///< a third of the given ids are out of range
    all_unused,
  };

  std::string name;
  Op::Problem problem;
  bool selection_bias = false;
  Spacing spacing = Spacing::dense;
  Values values = Values::ordinary;
};

struct NarrowRoutesCase {
  using Op = NarrowRoutes;

  std::string name;
  Op::Problem problem;
  std::int32_t tokens = 1;
  std::int32_t slots = 1;
  std::int32_t first_token = 0;
  std::int32_t end_token = 0;
};

struct CombineCase {
  using Op = Combine;
  using Residual = MatmulCase::Residual;
  enum class Shared : std::uint8_t { none, plain, gated };

  std::string name;
  Op::Problem problem;
  Shared shared = Shared::none;
  Residual residual = Residual::none;
  Spacing output = Spacing::padded;
};

struct Sequence {
  std::int32_t cached = 0;
  std::int32_t added = 1;
};

/// Where a batch's pages lie in the pool.
struct Paging {
  /// Of their shuffle.
  std::uint64_t seed = 21;
  /// Whether they all begin beyond element 2^32. The pool before them has no memory.
  bool far = false;
};

struct CacheAppendCase {
  using Op = CacheAppend;
  enum class Layout : std::uint8_t {
    fused,     ///< columns of one matrix, with the queries prepared in place
    separate,  ///< three matrices of unlike spacing, and a fourth for the prepared queries
  };

  std::string name;
  Op::Problem problem;
  std::vector<Sequence> sequences;
  Spacing spacing = Spacing::dense;
  /// Added to each token's index to give its position.
  std::int32_t position_offset = 0;
  Layout layout = Layout::fused;
  bool norm_weight = true;
  bool norm_bias = false;
  Paging paging = {};
};

struct CacheMoveCase {
  using Op = CacheMove;

  std::string name;
  Op::Problem problem;
  std::int64_t slot_bytes = 1;
};

struct AttentionCase {
  using Op = Attend;

  std::string name;
  Op::Problem problem;
  std::vector<Sequence> sequences;
  Spacing spacing = Spacing::padded;
  Paging paging = {};
  /// The deviation of the values, unless they are the keys.
  float value_gain = 1;
};

struct EmbeddingCase {
  using Op = Embedding;

  std::string name;
  Op::Problem problem;
  bool positions = false;
  Spacing spacing = Spacing::dense;
};

struct GroupNormCase {
  using Op = GroupNorm;

  std::string name;
  Op::Problem problem;
  std::vector<std::int32_t> first_token;
  Spacing spacing = Spacing::padded;
};

struct SamplingCase {
  using Op = Sampling;
  enum class Values : std::uint8_t {
    ordinary,
    ties,        ///< whole numbers
    non_finite,  ///< NaN and minus infinity everywhere; rows 0 and 1 hold nothing else
  };

  std::string name;
  Op::Problem problem;
  Spacing spacing = Spacing::dense;
  Values values = Values::ordinary;
};

/// For operations whose problem says it all.
template <class Operation>
struct PlainCase {
  using Op = Operation;

  std::string name;
  typename Op::Problem problem;
  Spacing spacing = Spacing::padded;
};

[[nodiscard]] const std::vector<PrologueCase>& prologue_cases();
[[nodiscard]] const std::vector<QuantizeCase>& quantize_cases();
[[nodiscard]] const std::vector<DequantizeCase>& dequantize_cases();
[[nodiscard]] const std::vector<MatmulCase>& matmul_cases();
[[nodiscard]] const std::vector<CacheAppendCase>& cache_append_cases();
[[nodiscard]] const std::vector<CacheMoveCase>& cache_move_cases();
[[nodiscard]] const std::vector<AttentionCase>& attention_cases();
[[nodiscard]] const std::vector<EmbeddingCase>& embedding_cases();
[[nodiscard]] const std::vector<SamplingCase>& sampling_cases();
[[nodiscard]] const std::vector<GroupNormCase>& group_norm_cases();
[[nodiscard]] const std::vector<RouteCase>& route_cases();
[[nodiscard]] const std::vector<NarrowRoutesCase>& narrow_routes_cases();
[[nodiscard]] const std::vector<CombineCase>& combine_cases();
[[nodiscard]] const std::vector<PlainCase<MeasureColumns>>& measure_columns_cases();
[[nodiscard]] const std::vector<PlainCase<AddProducts>>& add_products_cases();
[[nodiscard]] const std::vector<PlainCase<GatherSymmetric>>& gather_symmetric_cases();
[[nodiscard]] const std::vector<PlainCase<FactorRows>>& factor_rows_cases();
[[nodiscard]] const std::vector<PlainCase<ScoreRounding>>& score_rounding_cases();
[[nodiscard]] const std::vector<PlainCase<RoundInputs>>& round_inputs_cases();

/// The parts joined by underscores, with only such characters as a test's name may have.
[[nodiscard]] std::string case_name(const std::vector<std::string>& parts);

/// The kernels that can be forced on a problem.
template <class Op>
[[nodiscard]] std::vector<std::string_view> accepting_kernels(const typename Op::Problem& problem,
                                                              const Hardware& hardware) {
  std::vector<std::string_view> names;
  for (const Kernel<Op>* kernel : backend_of(hardware.kind).kernels<Op>()) {
    try {
      if (!problem.empty()) {
        static_cast<void>(choose<Op>(problem, hardware, kernel->name()));
      }
      names.push_back(kernel->name());
    } catch (const InvalidArgument&) {
      continue;
    }
  }
  return names;
}

/// Adds a case on every kernel that accepts it.
template <class Case>
void prepare_case(Preparation& preparation, const Case& entry, const Hardware& hardware) {
  using Op = typename Case::Op;
  for (const std::string_view kernel : accepting_kernels<Op>(entry.problem, hardware)) {
    preparation.add<Op>(entry.problem, kernel);
  }
}

/// All that the tables need on some hardware, which may be absent.
[[nodiscard]] Preparation prepare_every_case(const Hardware& hardware);

}  // namespace narrowgauge::test
