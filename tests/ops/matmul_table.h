#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/cases.h"

namespace narrowgauge::test {

/// How a batch is routed.
struct ExpertLoad {
  std::int64_t tokens = 0;
  std::int64_t slots = 1;
  /// Of each expert. Together they may be fewer than all the tokens' slots.
  std::vector<std::int32_t> rows = {};
};

class MatmulTable {
 public:
  struct Sizes {
    std::int64_t m = 0;
    std::int64_t n = 0;
    std::int64_t k = 0;
  };

  struct ExpertSizes {
    ExpertLoad load;
    std::int64_t n = 0;
    std::int64_t k = 0;
  };

  /// What sets a case apart. Types that are left out follow the input's.
  struct Variation {
    DType type = DType::bf16;
    std::optional<DType> output_type = {};
    std::optional<DType> weight_type = {};
    bool prequantized = false;
    Spacing input = Spacing::dense;
    Spacing output = Spacing::dense;
    bool gathered = false;
    std::optional<Norm::Kind> norm = {};
    bool bias = false;
    Epilogue epilogue = {};
    MatmulCase::Residual residual = MatmulCase::Residual::none;
    MatmulCase::Values values = MatmulCase::Values::ordinary;
    bool shares_scales = false;
    Math math = Math::exact;
    ColumnMap column_map = {};
    bool static_scale = false;
    bool prologue_by_expert = false;
    bool narrowed = false;
  };

  void add(const std::string& label, const Scheme& scheme, Sizes sizes, const Variation& variation);

  /// With few rows and with many, since different kernels serve them.
  void add_both(const std::string& label, const Scheme& scheme, const Variation& variation);

  void add_over_experts(const std::string& label, const Scheme& scheme, const ExpertSizes& sizes,
                        const Variation& variation);

  [[nodiscard]] std::vector<MatmulCase> cases() const { return cases_; }

 private:
  std::vector<MatmulCase> cases_;
};

/// Their names all begin with "experts".
void add_experts(MatmulTable& table);

}  // namespace narrowgauge::test
