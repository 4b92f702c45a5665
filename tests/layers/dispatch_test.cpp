#include "layers/dispatch.h"

#include "core/check.h"
#include "model/tiny_checkpoint.h"
#include "ops/cases.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

LinearProblem problem_in(std::string_view scheme, std::int64_t rows) {
  return {.scheme = Scheme::named(scheme), .rows = rows, .out_features = 4096, .in_features = 4096};
}

TEST(Explain, SaysWhenTheInputIsStaged) {
  const Hardware hardware = Hardware::of(Device::reference());
  EXPECT_FALSE(explain(problem_in("w4a16", 1), hardware).stages_input);
  const KernelChoice choice = explain(problem_in("w8a8-int8", 1), hardware);
  EXPECT_EQ(choice.kernel, "reference.loops");
  EXPECT_TRUE(choice.stages_input);
  EXPECT_TRUE(choice.refusals.empty());
}

TEST(Explain, GivesAReasonForEachKernelBeforeTheChosenOne) {
  for (const Hardware& hardware :
       {Hardware::of(Device::cpu()), Hardware::named("h100"), Hardware::named("a100")}) {
    const KernelList<Matmul> kernels = backend_of(hardware.kind).kernels<Matmul>();
    for (const std::string_view scheme : Scheme::names()) {
      for (const std::int64_t rows : {1, 4096}) {
        const KernelChoice choice = explain(problem_in(scheme, rows), hardware);
        ASSERT_LT(choice.refusals.size(), kernels.size());
        EXPECT_EQ(choice.kernel, kernels[choice.refusals.size()]->name());
        for (std::size_t i = 0; i < choice.refusals.size(); ++i) {
          EXPECT_EQ(choice.refusals[i].kernel, kernels[i]->name());
          EXPECT_FALSE(choice.refusals[i].reason.empty());
        }
      }
    }
  }
}

TEST(Explain, RefusesProblemsThatNoLayerCouldHave) {
  const Hardware hardware = Hardware::named("h100");
  EXPECT_REFUSED(explain(problem_in("none", -1), hardware), "got -1");
  EXPECT_REFUSED(explain({.scheme = {}, .out_features = 4}, hardware), "K = 0");
  EXPECT_REFUSED(
      explain({.scheme = {}, .out_features = 4, .in_features = 4, .dtype = DType::i8}, hardware),
      "got int8");
  EXPECT_REFUSED(Hardware::named("h1000"), "unknown hardware 'h1000'");
}

TEST(Dispatch, AForcedKernelThrowsItsRefusal) {
  const Hardware hardware = Hardware::named("a100");
  const Matmul::Problem problem = {.rows = {.count = 4096},
                                   .weight = {.scheme = {}, .n = 4096, .k = 4096},
                                   .input = DType::bf16,
                                   .output = DType::bf16};
  const std::vector<KernelChoice::Refusal> refusals = choose<Matmul>(problem, hardware).refusals;
  ASSERT_FALSE(refusals.empty());
  for (const KernelChoice::Refusal& refusal : refusals) {
    EXPECT_REFUSED(choose<Matmul>(problem, hardware, refusal.kernel),
                   refusal.kernel + ": " + refusal.reason);
  }
}

TEST(Dispatch, HopperGathersFirstOnlyForManyRowsOfWideExperts) {
  const auto choice = [](std::int64_t tokens, std::int64_t channels) {
    const Matmul::Problem problem = {
        .rows = {.count = 2 * tokens, .gathered = true, .experts = 8, .sources = tokens},
        .weight = {.scheme = {}, .n = channels, .k = 4096},
        .input = DType::bf16,
        .output = DType::bf16};
    return choose<Matmul>(problem, Hardware::named("h100"));
  };
  EXPECT_EQ(choice(4096, 28672).kernel, "cuda.wgmma");
  EXPECT_TRUE(choice(4096, 28672).stages_input);
  EXPECT_FALSE(choice(256, 28672).stages_input);
  EXPECT_FALSE(choice(4096, 1536).stages_input);
}

TEST(Dispatch, EachKernelOfAnH100HasCasesAndEachCaseAKernelOnAnyCard) {
  const auto check = [](const auto& table) {
    using Op = typename std::remove_reference_t<decltype(table)>::value_type::Op;
    std::set<std::string_view> used;
    for (const auto& entry : table) {
      EXPECT_FALSE(accepting_kernels<Op>(entry.problem, Hardware::named("a100")).empty())
          << entry.name;
      if (!entry.problem.empty()) {
        const auto kernels = accepting_kernels<Op>(entry.problem, Hardware::named("h100"));
        used.insert(kernels.begin(), kernels.end());
      }
    }
    EXPECT_EQ(used.size(), backend_of(Device::Kind::cuda).kernels<Op>().size()) << Op::kName;
  };
  check(prologue_cases());
  check(quantize_cases());
  check(dequantize_cases());
  check(matmul_cases());
  check(cache_append_cases());
  check(attention_cases());
  check(embedding_cases());
  check(sampling_cases());
  check(route_cases());
  check(narrow_routes_cases());
  check(combine_cases());
}

TEST(Contexts, GrowScratchRarelyAndKeepAreasApart) {
  CountingContext counting(Device::reference());
  Context& context = counting.context;
  counting.allocations = 0;
  for (std::int64_t bytes = 1; bytes <= 1024; ++bytes) {
    context.impl().scratch(Scratch::layer, bytes);
  }
  EXPECT_EQ(counting.allocations, 11);
  EXPECT_NE(context.impl().scratch(Scratch::layer, 8), context.impl().scratch(Scratch::model, 8));
}

TEST(Contexts, CheckTheirOptions) {
  EXPECT_EQ(Context(Device::cpu(), {.threads = 3}).impl().hardware().processors, 3);
  EXPECT_REFUSED(Context(Device::cpu(), {.threads = -1}), "threads must be 0 to 1024, got -1");
  EXPECT_REFUSED(Context(Device::cpu(), {.threads = 1'000'000}), "got 1000000");
  const Allocator failing = [](std::size_t /*bytes*/) { return nullptr; };
  EXPECT_THROW(Context(Device::cpu(), {.allocator = failing}), DeviceError);
  const Allocator misaligned = [](std::size_t bytes) {
    const std::shared_ptr<void> memory =
        runtime_of(Device::cpu()).allocate(static_cast<std::int64_t>(bytes) + 16);
    return std::shared_ptr<void>(memory, static_cast<std::byte*>(memory.get()) + 16);
  };
  EXPECT_REFUSED(Context(Device::cpu(), {.allocator = misaligned}), "aligned to 256 bytes");
}

using ContextOnDevice = DeviceTest;

TEST_P(ContextOnDevice, CopiesDenseTensorsInEveryDirection) {
  Context context(GetParam());
  const Tensor source = Random(1).tensor(DType::f16, {5, 7});
  const Tensor first = context.allocate(DType::f16, {5, 7});
  const Tensor second = context.allocate(DType::f16, {5, 7});
  const Tensor result = Tensor::allocate(DType::f16, {5, 7});
  context.copy(source, first);
  context.copy(first, second);
  context.copy(second, result);
  EXPECT_TRUE(all_equal(result, source));

  EXPECT_REFUSED(context.copy(source.slice(0, 0, 2), first),
                 "got float16 [2, 7] and float16 [5, 7]");
  EXPECT_REFUSED(context.copy(source.slice(1, 0, 2), first.slice(1, 0, 2)), "must be dense");
  EXPECT_REFUSED(context.copy(source, Tensor::view(first.data(), DType::f16, {5, 7},
                                                   {.device = Device::cuda(99)})),
                 "got cuda:99");
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(ContextOnDevice);

}  // namespace
}  // namespace narrowgauge::test
