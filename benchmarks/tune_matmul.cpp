// Times every configuration of the CUDA matmul kernels, beside the one that the planner picks, and
// checks each against the plain FMA kernel. The planner's constants are fitted to its output.
//
// Usage: tune_matmul SCHEME,... ROWS,... [NxK,... [PATTERN]]
// Prints one CSV row for each configuration in whose name the regular expression is found. A scheme
// may end in ":weight-only" or ":fast".

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/matmul/few_rows.h"
#include "backends/cuda/matmul/tiled.h"
#include "bench/timing.h"
#include "core/check.h"
#include "formats/canonical.h"
#include "formats/numbers.h"
#include "layers/projection.h"
#include "model/random_model.h"

namespace narrowgauge::cuda {
namespace {

struct Candidate {
  std::string label;
  Program program;
  std::function<void(const Matmul::Operands&, const Execution&)> run;
};

std::vector<std::string> split(const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, ',');) {
    parts.push_back(part);
  }
  return parts;
}

std::string label_of(const FewRowsPlan& plan) {
  return concat("few_rows t", plan.tokens, " d", plan.depth);
}

std::string label_of(const TiledPlan& plan) {
  return concat(plan.instructions == Instructions::hopper ? "wgmma t" : "mma t", plan.tile.tokens,
                " g", plan.tile.groups, " p", plan.tile.panels, " s", plan.tile.slices, " c",
                plan.cluster, plan.tile.token_rows ? " rows" : "");
}

template <class Plan>
Candidate candidate_of(const Matmul::Problem& problem, const Plan& plan) {
  return {.label = label_of(plan),
          .program = program_of(problem, plan),
          .run = [=](const auto&... arguments) { run_plan(problem, plan, arguments...); }};
}

/// The plan that a kernel would pick is marked with a star.
std::vector<Candidate> candidates_of(const Matmul::Problem& problem, const Hardware& hardware) {
  std::vector<Candidate> candidates;
  const auto add = [&](const auto& plan, const auto& picked) {
    candidates.push_back(candidate_of(problem, plan));
    candidates.back().label += label_of(plan) == label_of(picked) ? " *" : "";
  };
  if (!few_rows_kernel().refusal(problem, hardware)) {
    const FewRowsPlan picked = plan_few_rows(problem, hardware);
    for (const int depth : {2, 3, 4}) {
      const FewRowsPlan plan = {.tokens = picked.tokens, .depth = depth};
      if (shared_bytes(problem, plan) <= shared_budget(hardware)) {
        add(plan, picked);
      }
    }
  }
  for (const Instructions instructions : {Instructions::hopper, Instructions::portable}) {
    for (const TiledPlan& plan : tiled_plans(problem, hardware, instructions)) {
      add(plan, plan_tiled(problem, hardware, instructions));
    }
  }
  return candidates;
}

/// One weight, in enough copies to defeat the cache, and activations for it.
class Workload {
 public:
  /// `largest` is the problem with the most rows.
  Workload(Context& context, const Scheme& scheme, const Matmul::Problem& largest)
      : context_(context),
        input_(upload(random_input(largest), context.device())),
        scales_(upload(random_scales(largest), context.device())),
        output_(context.allocate(DType::bf16, {largest.rows.count, largest.weight.n})),
        weights_(random_weights(context, scheme, largest.weight)) {}

  void report(const std::string& name, const Matmul::Problem& problem,
              const std::vector<Candidate>& candidates) {
    run<Matmul>(context_, problem, next_operands(), "cuda.fma");
    const std::vector<float> expected = sample_output(problem.rows.count);
    for (const Candidate& candidate : candidates) {
      const double seconds = time(candidate, problem.rows.count);
      std::cout << name << ',' << problem.rows.count << ',' << problem.weight.n << ','
                << problem.weight.k << ',' << candidate.label << ',' << seconds * 1e6 << ','
                << error(sample_output(problem.rows.count), expected) << std::endl;
    }
  }

 private:
  static Tensor random_input(const Matmul::Problem& problem) {
    const Tensor values = random_matrix(problem.rows.count, problem.weight.k, 2);
    if (is_float(problem.input)) {
      return values;
    }
    return quantize(values, {.weights = Quantization{.element = problem.input}}).codes();
  }

  static Tensor random_scales(const Matmul::Problem& problem) {
    return convert(random_matrix(problem.rows.count, ceil_div(problem.weight.k, 128), 1),
                   DType::f32);
  }

  static bench::Ring<Tensor> random_weights(Context& context, const Scheme& scheme,
                                            const WeightSpec& spec) {
    const QuantizedWeight weight = quantize(random_matrix(spec.n, spec.k, 3), scheme);
    const Tensor packed = Tensor::allocate(DType::u8, {weight_layout().packed_bytes(spec)});
    weight_layout().pack({spec.scheme, canonical(weight).weight.tensors()}, bytes_in(packed));
    const auto copy = [&](const Tensor& /*first*/) { return upload(packed, context.device()); };
    return {copy(packed), packed.elements(), copy};
  }

  [[nodiscard]] Matmul::Operands next_operands() {
    return {.input = {as_matrix(input_, "input")},
            .input_scales = {.scales = static_cast<const float*>(scales_.data()),
                             .token_stride = scales_.shape()[1],
                             .group_stride = 1},
            .weight = static_cast<const std::byte*>(weights_.next().data()),
            .output = as_matrix(output_, "output")};
  }

  double time(const Candidate& candidate, std::int64_t rows) {
    Context::Impl& impl = context_.impl();
    const Execution execution = impl.execution(0);
    impl.runtime().fill(bytes_in(output_.slice(0, 0, rows)), std::byte{0xFF}, impl.stream());
    return bench::seconds_per_call(context_, weights_.size(),
                                   [&] { candidate.run(next_operands(), execution); });
  }

  /// Up to nine rows, from the first to the last.
  std::vector<float> sample_output(std::int64_t rows) {
    const std::int64_t columns = output_.shape()[1];
    const std::int64_t count = std::min<std::int64_t>(rows, 9);
    const Tensor sample = Tensor::allocate(DType::bf16, {count, columns});
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t row = i * (rows - 1) / std::max<std::int64_t>(count - 1, 1);
      context_.copy(output_.slice(0, row, row + 1), sample.slice(0, i, i + 1));
    }
    std::vector<float> values(sample.elements());
    load_numbers(static_cast<const std::byte*>(sample.data()), DType::bf16, values);
    return values;
  }

  static double error(const std::vector<float>& actual, const std::vector<float>& expected) {
    double wrong = 0;
    double all = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      wrong += std::pow(actual[i] - expected[i], 2);
      all += std::pow(expected[i], 2);
    }
    return std::sqrt(wrong / all);
  }

  Context& context_;
  Tensor input_;
  Tensor scales_;
  Tensor output_;
  bench::Ring<Tensor> weights_;
};

struct Format {
  Scheme scheme;
  Math math = Math::exact;
};

Format format_named(const std::string& name) {
  Format format = {Scheme::named(name.substr(0, name.find(':')))};
  if (name.ends_with(":weight-only")) {
    format.scheme.activations.reset();
  } else if (name.ends_with(":fast")) {
    format.math = Math::fast;
  }
  return format;
}

/// The problems on one weight, with their input already quantized where the scheme asks for it.
std::vector<Matmul::Problem> problems_of(const Format& format, const std::string& shape,
                                         const std::vector<std::string>& row_counts) {
  const Scheme& scheme = format.scheme;
  const WeightSpec spec = {.scheme = scheme,
                           .element = scheme.weights ? scheme.weights->element : DType::bf16,
                           .n = std::stoll(shape),
                           .k = std::stoll(shape.substr(shape.find('x') + 1))};
  Matmul::Problem problem = {.rows = {},
                             .weight = packed_spec(spec, format.math),
                             .input = DType::bf16,
                             .output = DType::bf16,
                             .math = format.math};
  std::vector<Matmul::Problem> problems;
  for (const std::string& rows : row_counts) {
    problem.rows.count = std::stoll(rows);
    problems.push_back(problem.after_prologue());
  }
  return problems;
}

void tune(const std::vector<std::string>& arguments) {
  require(arguments.size() >= 2 && arguments.size() <= 4,
          "usage: tune_matmul SCHEME,... ROWS,... [NxK,... [PATTERN]]");
  const std::string shapes =
      arguments.size() > 2 ? arguments[2] : "6144x4096,4096x4096,28672x4096,4096x14336";
  Context context(Device::cuda());
  const std::regex pattern(arguments.size() > 3 ? arguments[3] : "");
  const auto chosen_for = [&](const Matmul::Problem& problem) {
    std::vector<Candidate> candidates = candidates_of(problem, context.impl().hardware());
    std::erase_if(candidates, [&](const Candidate& candidate) {
      return !std::regex_search(candidate.label, pattern);
    });
    return candidates;
  };

  std::cout << "scheme,m,n,k,configuration,microseconds,error\n";
  for (const std::string& scheme : split(arguments[0])) {
    for (const std::string& shape : split(shapes)) {
      const auto problems = problems_of(format_named(scheme), shape, split(arguments[1]));
      std::vector<Program> programs;
      for (const Matmul::Problem& problem : problems) {
        for (const Candidate& candidate : chosen_for(problem)) {
          programs.push_back(candidate.program);
        }
      }
      context.impl().runtime().load(programs);

      const auto rows = [](const Matmul::Problem& problem) { return problem.rows.count; };
      Workload workload(context, format_named(scheme).scheme, std::ranges::max(problems, {}, rows));
      for (const Matmul::Problem& problem : problems) {
        workload.report(scheme, problem, chosen_for(problem));
      }
    }
  }
}

}  // namespace
}  // namespace narrowgauge::cuda

int main(int argc, char** argv) {
  try {
    narrowgauge::cuda::tune({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
