#include "core/check.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;

std::vector<EmbeddingCase> make_cases() {
  std::vector<EmbeddingCase> cases;
  const auto add = [&](const std::string& label,
                       const Embedding::Problem& problem) -> EmbeddingCase& {
    const std::string details =
        concat(problem.tokens, "x", problem.columns, " ", problem.table, " to ", problem.output);
    return cases.emplace_back(
        EmbeddingCase{.name = case_name({label, details}), .problem = problem});
  };
  for (const DType table : {f32, f16, bf16}) {
    for (const DType output : {f32, f16, bf16}) {
      add("tokens", {.tokens = 5, .columns = 576, .table = table, .output = output});
      add("positions", {.tokens = 33, .columns = 77, .table = table, .output = output}).positions =
          true;
    }
  }
  const auto of_size = [](std::int64_t tokens, std::int64_t columns) {
    return Embedding::Problem{.tokens = tokens, .columns = columns, .table = bf16, .output = bf16};
  };
  add("scaled", of_size(5, 203)).problem.scale = 14.25F;
  add("scaled", {.tokens = 5, .columns = 77, .scale = 8.775F}).positions = true;
  add("edges", of_size(0, 64));
  add("edges", of_size(1, 1));
  add("edges", of_size(70000, 3));
  add("positions", of_size(3, 8200)).positions = true;
  add("padded", of_size(9, 203)).spacing = Spacing::padded;
  add("unaligned", of_size(9, 256)).spacing = Spacing::unaligned;
  return cases;
}

class EmbeddingTrial : public Trial {
 public:
  explicit EmbeddingTrial(const EmbeddingCase& entry) : case_(entry) {
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  [[nodiscard]] Outputs run(Rig& rig) const final {
    constexpr std::int64_t kVocabulary = 50;
    constexpr std::int64_t kPositions = 20;
    const Embedding::Problem& problem = case_.problem;
    Random random(1);
    const auto table_of = [&](std::int64_t rows) {
      return rig.input(random.tensor(problem.table, {rows, problem.columns}), case_.spacing);
    };
    const Placed output =
        rig.output(problem.output, {problem.tokens, problem.columns}, case_.spacing);
    Embedding::Operands operands = {
        .tokens = rig.input(random.indices(problem.tokens, kVocabulary)),
        .token_table = table_of(kVocabulary),
        .output = output.matrix};
    if (case_.positions) {
      operands.positions = rig.input(random.indices(problem.tokens, kPositions));
      operands.position_table = table_of(kPositions);
    }
    rig.run<Embedding>(problem, operands);
    return {Rig::read(output)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], expected_[0]));
  }

 private:
  const EmbeddingCase& case_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<EmbeddingTrial>("EmbeddingCases", embedding_cases());

}  // namespace

const std::vector<EmbeddingCase>& embedding_cases() {
  static const std::vector<EmbeddingCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
