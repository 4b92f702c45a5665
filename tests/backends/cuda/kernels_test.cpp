#include <gmock/gmock.h>

#include <set>
#include <tuple>

#include "backends/cuda/compiler.h"
#include "backends/cuda/gpu_runtime.h"
#include "backends/cuda/matmul/tiled.h"
#include "backends/cuda/nvrtc_test.h"
#include "backends/cuda/scaling.h"
#include "layers/projection.h"
#include "ops/cases.h"

// Compiles the device code, which needs no GPU, and reads the assembler's report.
namespace narrowgauge::cuda {
namespace {

using testing::HasSubstr;
using testing::Not;

/// The tables need too many programs to compile them all. In these, every kernel still meets every
/// value of each of its constants.
std::vector<Program> covering_subset(const std::set<Program>& programs) {
  std::set<std::pair<std::string_view, Program::Constant>> covered;
  const auto novelty = [&](const Program& program) {
    const auto is_new = [&](const Program::Constant& constant) {
      return !covered.contains({program.kernel, constant});
    };
    return std::ranges::count_if(program.constants, is_new) + (is_new({}) ? 1 : 0);
  };

  std::vector<Program> subset;
  while (true) {
    const Program& best = *std::ranges::max_element(programs, {}, novelty);
    if (novelty(best) == 0) {
      return subset;
    }
    subset.push_back(best);
    // The empty constant stands for the kernel itself, which may have no others.
    covered.insert({best.kernel, {}});
    for (const Program::Constant& constant : best.constants) {
      covered.insert({best.kernel, constant});
    }
  }
}

/// The MLP and the attention of a block of Llama 3 8B, on the kernels that they would get.
Preparation prepare_llama_block(const Scheme& scheme, Math math, const Hardware& hardware) {
  constexpr DType kType = DType::bf16;
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    const DType element = scheme.weights ? scheme.weights->element : kType;
    return packed_spec({.scheme = scheme, .element = element, .n = n, .k = k}, math);
  };
  const Epilogue gated = {.activation = Activation::silu, .gated = true};

  Preparation preparation(hardware);
  for (const std::int64_t rows : {1, 16, 256, 4096}) {
    const auto add = [&](const WeightSpec& spec, std::optional<Norm> norm, Epilogue epilogue) {
      preparation.add<Matmul>({.rows = {.count = rows},
                               .weight = spec,
                               .input = kType,
                               .norm = norm,
                               .epilogue = epilogue,
                               .output = kType,
                               .math = math});
    };
    add(weight(28672, 4096), Norm{}, gated);
    add(weight(4096, 14336), std::nullopt, {});
    preparation.add<Attend>({
        .batch = {.sequences = 1, .tokens = rows, .max_new_tokens = rows, .max_keys = 8192},
        .heads = {.query = 32, .key_value = 8, .size = 128},
        .dtype = kType,
    });
  }
  return preparation;
}

std::set<Program> programs_of_every_scheme(const Hardware& hardware) {
  std::set<Program> programs;
  const auto add = [&](std::string_view scheme, Math math) {
    const Preparation block = prepare_llama_block(Scheme::named(scheme), math, hardware);
    programs.insert(block.programs().begin(), block.programs().end());
  };
  for (const std::string_view name : Scheme::names()) {
    add(name, Math::exact);
  }
  add("mxfp4", Math::fast);
  return programs;
}

template <class Case>
void expect_every_kernel_reached(const std::vector<Case>& table, const Hardware& hardware) {
  using Op = typename Case::Op;
  std::set<std::string_view> reached;
  for (const Case& entry : table) {
    if (!entry.problem.empty()) {
      const auto names = test::accepting_kernels<Op>(entry.problem, hardware);
      reached.insert(names.begin(), names.end());
    }
  }
  for (const Kernel<Op>* kernel : backend().kernels<Op>()) {
    EXPECT_THAT(reached, testing::Contains(kernel->name())) << Op::kName;
  }
}

TEST(CaseTables, ReachTokenRowsWholeSplitAndStacked) {
  const Hardware hopper = Hardware::named("h100");
  std::set<std::pair<int, bool>> tokens_and_split;
  bool stacks = false;
  for (const test::MatmulCase& entry : test::matmul_cases()) {
    if (entry.problem.weight.has_wide_scales && !entry.problem.empty()) {
      const TiledPlan plan =
          plan_tiled(entry.problem.after_prologue(), hopper, Instructions::hopper);
      stacks |= plan.tile.stacked;
      if (plan.tile.token_rows && !plan.tile.stacked) {
        tokens_and_split.emplace(plan.tile.tokens, plan.is_split());
      }
    }
  }
  using testing::Pair;
  EXPECT_THAT(tokens_and_split,
              testing::IsSupersetOf({Pair(64, false), Pair(64, true), Pair(128, false)}));
  EXPECT_TRUE(stacks);
}

TEST(CaseTables, ReachEveryGpuKernel) {
  const Hardware hopper = Hardware::named("h100");
  expect_every_kernel_reached(test::prologue_cases(), hopper);
  expect_every_kernel_reached(test::matmul_cases(), hopper);
  expect_every_kernel_reached(test::cache_append_cases(), hopper);
  expect_every_kernel_reached(test::attention_cases(), hopper);
  expect_every_kernel_reached(test::embedding_cases(), hopper);
  expect_every_kernel_reached(test::sampling_cases(), hopper);
  expect_every_kernel_reached(test::route_cases(), hopper);
  expect_every_kernel_reached(test::narrow_routes_cases(), hopper);
  expect_every_kernel_reached(test::combine_cases(), hopper);
  expect_every_kernel_reached(test::add_products_cases(), hopper);
}

class KernelsCompileCleanly : public test::NvrtcTest {
 protected:
  static void expect_clean(const std::vector<Program>& programs, const Hardware& hardware) {
    const std::vector<Binary> binaries = Compiler(hardware.compute_capability).compile(programs);
    for (std::size_t index = 0; index < programs.size(); ++index) {
      SCOPED_TRACE(source_of(programs[index]).text);
      const std::string& log = binaries[index].log;
      EXPECT_THAT(log, Not(testing::ContainsRegex("[1-9][0-9]* bytes (stack frame|spill)")));
      EXPECT_THAT(log, HasSubstr(" 0 bytes spill stores")) << "the report has changed its form";
      // Serialized `wgmma` and an ignored `setmaxnreg` are only remarks, under this heading.
      EXPECT_THAT(log, Not(HasSubstr("Performance Loss")));
      EXPECT_THAT(log, Not(HasSubstr("serialized")));
      EXPECT_THAT(log, Not(HasSubstr("warning")));
      expect_registers_to_trade(programs[index], log);
    }
  }

 private:
  /// A warp that asks for more registers waits for ever, unless its block was given them all.
  static void expect_registers_to_trade(const Program& program, const std::string& log) {
    if (program.kernel == "WgmmaAttention") {
      EXPECT_THAT(log, HasSubstr("Used 168 registers"));
    } else if (program.kernel == "LatentAttention") {
      EXPECT_THAT(log, HasSubstr("Used 128 registers"));
    }
  }
};

TEST_F(KernelsCompileCleanly, ForTheCaseTablesOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  std::set<Program> programs = test::prepare_every_case(hardware).programs();
  programs.insert(read_program());
  expect_clean(covering_subset(programs), hardware);
}

/// Hopper is the tuned target, where a spill in any of these would cost speed unnoticed.
TEST_F(KernelsCompileCleanly, ForALargeModelOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  const std::set<Program> programs = programs_of_every_scheme(hardware);
  expect_clean({programs.begin(), programs.end()}, hardware);
}

/// Both products of Qwen3-30B-A3B's experts. Gathering takes registers from the main loop.
TEST_F(KernelsCompileCleanly, ForTilesOverExpertsOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  std::set<Program> programs;
  const auto add = [&](const Scheme& scheme, std::int64_t tokens, bool up) {
    const WeightSpec weight = {.scheme = scheme,
                               .element = scheme.weights ? scheme.weights->element : DType::bf16,
                               .n = up ? 1536 : 2048,
                               .k = up ? 2048 : 768};
    const Matmul::Problem problem = {
        .rows = {.count = 8 * tokens, .gathered = up, .experts = 128, .sources = up ? tokens : 0},
        .weight = packed_spec(weight, Math::exact),
        .input = DType::bf16,
        .epilogue = {.activation = up ? Activation::silu : Activation::identity, .gated = up},
        .output = DType::bf16};
    programs.insert(wgmma_kernel().programs(problem.after_prologue(), hardware).front());
  };
  for (const std::string_view name : {"none", "w4a16", "w8a8-fp8", "w8a8-fp8-block", "mxfp4"}) {
    for (const std::int64_t tokens : {256, 4096}) {
      add(Scheme::named(name), tokens, true);
      add(Scheme::named(name), tokens, false);
    }
  }
  expect_clean({programs.begin(), programs.end()}, hardware);
}

/// The head sizes and variants of Mistral, Phi-3, Qwen3 and Gemma.
TEST_F(KernelsCompileCleanly, ForTheAttentionOfEachFamilyOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  Preparation preparation(hardware);
  const auto add = [&](std::int64_t size, std::optional<float> softcap, const Mask& mask) {
    for (const std::int64_t rows : {1, 4096}) {
      preparation.add<Attend>({
          .batch = {.sequences = 1, .tokens = rows, .max_new_tokens = rows, .max_keys = 8192},
          .heads = {.query = 16, .key_value = 8, .size = size},
          .dtype = DType::bf16,
          .score = {.softcap = softcap},
          .mask = mask,
      });
    }
  };
  for (const std::int64_t size : {96, 128, 256}) {
    add(size, std::nullopt, {.window = 4096});
  }
  for (const std::int64_t size : {128, 256}) {
    add(size, 50, {});
    add(size, 50, {.window = 4096});
  }
  expect_clean({preparation.programs().begin(), preparation.programs().end()}, hardware);
}

/// Hooks take the most registers when all are on, or all that leave a step its full length.
TEST_F(KernelsCompileCleanly, ForTheHeaviestAttentionOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  Preparation preparation(hardware);
  Attend::Problem problem = {
      .batch = {.sequences = 1, .tokens = 4096, .max_new_tokens = 4096, .max_keys = 4096},
      .heads = {.size = 128},
      .dtype = DType::bf16,
      .score = {.logn_length = 100, .softcap = 50, .learned_sinks = true},
      .mask = {.window = 100, .sink_tokens = 4, .extent = Mask::Extent::prefix}};
  preparation.add<Attend>(problem);

  problem.heads.size = 256;
  problem.score.bias = Score::Bias::by_distance;
  problem.mask.sparsity.emplace();
  problem.mask.padded = true;
  problem.mask.custom = Mask::Custom::tree;
  preparation.add<Attend>(problem);
  expect_clean({preparation.programs().begin(), preparation.programs().end()}, hardware);
}

/// A token and a prompt for each of these, on the kernels that they would get.
std::vector<Program> programs_of(std::vector<Attend::Problem> problems, const Hardware& hardware) {
  Preparation preparation(hardware);
  for (Attend::Problem& problem : problems) {
    for (const std::int64_t rows : {1, 4096}) {
      problem.batch = {.sequences = 1, .tokens = rows, .max_new_tokens = rows, .max_keys = 8192};
      preparation.add<Attend>(problem);
    }
  }
  return {preparation.programs().begin(), preparation.programs().end()};
}

TEST_F(KernelsCompileCleanly, ForCachesOfCodes) {
  std::vector<Attend::Problem> problems;
  const auto add = [&](std::int64_t size, DType codes, bool token_scales) {
    problems.push_back({.batch = {},
                        .heads = {.query = 32, .key_value = 8, .size = size},
                        .dtype = DType::bf16,
                        .cache = {.codes = codes, .token_scales = token_scales}});
  };
  for (const DType codes : {DType::e4m3, DType::i8}) {
    add(128, codes, false);
    add(128, codes, true);
  }
  add(256, DType::i8, true);
  for (const std::string_view card : {"h100", "a100"}) {
    const Hardware hardware = Hardware::named(card);
    expect_clean(programs_of(problems, hardware), hardware);
  }
}

TEST_F(KernelsCompileCleanly, ForAttentionInE4m3OnHopper) {
  const Hardware hardware = Hardware::named("h100");
  const Attend::Problem plain = {.batch = {},
                                 .heads = {.query = 32, .key_value = 8, .size = 128},
                                 .dtype = DType::bf16,
                                 .cache = {.codes = DType::e4m3},
                                 .math = Math::fast};
  Attend::Problem scaled = plain;
  scaled.cache.token_scales = true;
  Attend::Problem hooked = scaled;
  hooked.score = {.logn_length = 100, .softcap = 50, .learned_sinks = true};
  hooked.mask = {.window = 100, .sink_tokens = 4, .extent = Mask::Extent::prefix};
  Attend::Problem heaviest = hooked;
  heaviest.score.bias = Score::Bias::by_distance;
  heaviest.mask.sparsity.emplace();
  heaviest.mask.padded = true;
  heaviest.mask.custom = Mask::Custom::tree;

  std::vector<Program> programs = programs_of({plain, scaled, hooked, heaviest}, hardware);
  std::erase_if(programs, [](const Program& program) {
    return std::ranges::count(program.constants, flag("kRoundsToFp8", true)) == 0;
  });
  EXPECT_EQ(programs.size(), 4U);
  expect_clean(programs, hardware);
}

/// DeepSeek's, expanded and absorbed.
TEST_F(KernelsCompileCleanly, ForLatentAttention) {
  constexpr Heads kAbsorbed = {.query = 128, .key_value = 1, .size = 576, .narrow_values = 512};
  const std::vector<Attend::Problem> problems = {
      {.batch = {},
       .heads = {.query = 128, .key_value = 128, .size = 192, .narrow_values = 128},
       .dtype = DType::bf16,
       .log_sums = Attend::LogSums::merged},
      {.batch = {}, .heads = kAbsorbed, .dtype = DType::bf16, .cache = {.latent = true}},
      {.batch = {}, .heads = kAbsorbed, .dtype = DType::f32, .cache = {.latent = true}},
      {.batch = {},
       .heads = kAbsorbed,
       .dtype = DType::bf16,
       .cache = {.codes = DType::e4m3, .token_scales = true, .latent = true}},
  };
  for (const std::string_view card : {"h100", "a100", "l40s"}) {
    const Hardware hardware = Hardware::named(card);
    expect_clean(programs_of(problems, hardware), hardware);
  }
}

/// Its two summing groups then share a line of values.
TEST_F(KernelsCompileCleanly, ForLatentValuesOfAnOddNumberOfLines) {
  const Hardware hardware = Hardware::named("h100");
  const auto of_size = [](std::int64_t size) {
    return Attend::Problem{.batch = {},
                           .heads = {.query = 16, .key_value = 1, .size = size},
                           .dtype = DType::bf16,
                           .cache = {.latent = true}};
  };
  std::vector<Program> programs = programs_of({of_size(192), of_size(448)}, hardware);
  std::erase_if(programs, [](const Program& each) { return each.kernel != "LatentAttention"; });
  EXPECT_EQ(programs.size(), 2U);
  expect_clean(programs, hardware);
}

/// Every hook that Hopper's kernel for latent caches takes. Codes leave them the fewest registers.
TEST_F(KernelsCompileCleanly, ForTheHeaviestLatentAttentionOnHopper) {
  const Hardware hardware = Hardware::named("h100");
  const Attend::Problem plain = {
      .batch = {},
      .heads = {.query = 128, .key_value = 1, .size = 576, .narrow_values = 512},
      .dtype = DType::bf16,
      .cache = {.latent = true},
      .score = {.logn_length = 100, .softcap = 50, .learned_sinks = true},
      .mask = {.window = 100,
               .sink_tokens = 4,
               .extent = Mask::Extent::prefix,
               .sparsity = BlockSparsity{},
               .padded = true,
               .custom = Mask::Custom::tree},
      .log_sums = Attend::LogSums::merged};
  Attend::Problem coded = plain;
  coded.cache = {.page_tokens = 16, .codes = DType::i8, .token_scales = true, .latent = true};

  const std::vector<Program> programs = programs_of({plain, coded}, hardware);
  EXPECT_EQ(std::ranges::count(programs, "LatentAttention", &Program::kernel), 2);
  expect_clean(programs, hardware);
}

TEST_F(KernelsCompileCleanly, ForALargeModelOnOtherCards) {
  for (const std::string_view card : {"a100", "l40s", "rtx5090"}) {
    SCOPED_TRACE(card);
    const Hardware hardware = Hardware::named(card);
    expect_clean(covering_subset(programs_of_every_scheme(hardware)), hardware);
  }
}

TEST_F(KernelsCompileCleanly, ForRoutingOnAmpere) {
  const Hardware hardware = Hardware::named("a100");
  const Routing grouped = {.top_k = 8, .groups = 8, .kept_groups = 4};
  const Matmul::Problem product = {
      .rows = {.count = 8, .gathered = true, .experts = 256, .sources = 1},
      .weight = {.scheme = {}, .element = DType::bf16, .n = 1536, .k = 2048},
      .input = DType::bf16};

  Preparation preparation(hardware);
  preparation.add<Route>({.tokens = 4096, .experts = 256, .slots = 8, .routing = grouped});
  preparation.add<NarrowRoutes>({.experts = 256});
  preparation.add<Matmul>(product, "cuda.few_rows");
  preparation.add<Combine>({.tokens = 1, .slots = 8, .columns = 2048});
  expect_clean({preparation.programs().begin(), preparation.programs().end()}, hardware);
}

TEST_F(KernelsCompileCleanly, ForGptqOnAmpere) {
  const Hardware hardware = Hardware::named("a100");
  Preparation preparation(hardware);
  preparation.add<MeasureColumns>({.rows = 1, .columns = 1, .dtype = DType::bf16});
  for (const DType dtype : {DType::bf16, DType::f32}) {
    preparation.add<AddProducts>({.rows = 1, .columns = 1, .depth = 1, .dtype = dtype});
  }
  preparation.add<FactorRows>({.rows = 1, .size = 1});
  preparation.add<RoundInputs>({.count = 1, .channels = 1});
  expect_clean({preparation.programs().begin(), preparation.programs().end()}, hardware);
}

TEST(CardsWithLittleSharedMemory, KeepLongRowsOnTheTensorCores) {
  for (const std::string_view name : Scheme::names()) {
    for (const std::int64_t rows : {1, 8, 48, 4096}) {
      const LinearProblem problem = {
          .scheme = Scheme::named(name), .rows = rows, .out_features = 4096, .in_features = 14336};
      EXPECT_NE(explain(problem, Hardware::named("l40s")).kernel, "cuda.fma") << name << rows;
    }
  }
}

}  // namespace
}  // namespace narrowgauge::cuda
