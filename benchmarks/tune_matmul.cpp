// Times every configuration of the CUDA matmul kernels, beside the one that the planner picks, and
// checks each against the plain FMA kernel. The planner's constants are fitted to its output.
//
// Usage: tune_matmul SCHEME,... TOKENS,... [SHAPE,... [PATTERN]]
// Prints one CSV row for each configuration in whose name the regular expression is found. A scheme
// may end in ":weight-only" or ":fast". A shape is NxK, or EXPERTSxSLOTSxHIDDENxWIDTH for both
// products of a gated mixture of experts, whose tokens pick their experts at random.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <regex>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/matmul/few_rows.h"
#include "backends/cuda/matmul/row_spread.h"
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

std::vector<std::string> split(const std::string& text, char separator = ',') {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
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
                plan.cluster, plan.tile.token_rows ? " rows" : "",
                plan.tile.stacked ? " stacked" : "", plan.sharers > 1 ? " shared" : "");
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
  if (problem.rows.experts == 0 && !few_rows_kernel().refusal(problem, hardware)) {
    const FewRowsPlan picked = plan_few_rows(problem, hardware);
    for (const int depth : {2, 3, 4}) {
      FewRowsPlan plan = {.tokens = picked.tokens, .depth = depth};
      lay_out(problem, plan);
      if (plan.shared_bytes <= shared_budget(hardware)) {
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

/// One product of a layer.
struct Shape {
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t experts = 0;
  std::int64_t slots = 1;
  /// Whether it is the experts' first, which gathers and gates.
  bool up = false;
};

std::vector<Shape> shapes_named(const std::string& names) {
  std::vector<Shape> shapes;
  for (const std::string& name : split(names)) {
    const std::vector<std::string> sizes = split(name, 'x');
    const auto size = [&](std::size_t index) { return std::stoll(sizes[index]); };
    require(sizes.size() == 2 || sizes.size() == 4, "a shape has two or four sizes, unlike ", name);
    if (sizes.size() == 2) {
      shapes.push_back({.n = size(0), .k = size(1)});
      continue;
    }
    shapes.push_back(
        {.n = 2 * size(3), .k = size(2), .experts = size(0), .slots = size(1), .up = true});
    shapes.push_back({.n = size(2), .k = size(3), .experts = size(0), .slots = size(1)});
  }
  return shapes;
}

/// As `Route` would write them.
struct Routes {
  Tensor offsets;
  Tensor row_tokens;
};

Routes random_routes(const Shape& shape, std::int64_t tokens, std::mt19937& engine, Device device) {
  std::vector<std::int32_t> experts(std::max<std::int64_t>(shape.experts, 1));
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<std::vector<std::int32_t>> expert_tokens(experts.size());
  for (std::int32_t token = 0; token < tokens; ++token) {
    std::ranges::shuffle(experts, engine);
    for (std::int64_t slot = 0; slot < shape.slots; ++slot) {
      expert_tokens[experts.at(slot)].push_back(token);
    }
  }

  std::vector<std::int32_t> offsets = {0};
  std::vector<std::int32_t> row_tokens;
  for (const std::vector<std::int32_t>& own : expert_tokens) {
    row_tokens.insert(row_tokens.end(), own.begin(), own.end());
    offsets.push_back(static_cast<std::int32_t>(row_tokens.size()));
  }
  const auto on_device = [&](std::vector<std::int32_t>& numbers) {
    return upload(Tensor::view(numbers.data(), DType::i32, {std::ssize(numbers)}), device);
  };
  return {.offsets = on_device(offsets), .row_tokens = on_device(row_tokens)};
}

/// One weight, in enough copies to defeat the cache, and activations for it.
class Workload {
 public:
  /// `largest` is the problem with the most rows.
  Workload(Context& context, const Scheme& scheme, const Shape& shape,
           const Matmul::Problem& largest)
      : context_(context),
        shape_(shape),
        input_(upload(random_input(largest), context.device())),
        scales_(upload(random_scales(largest), context.device())),
        output_(context.allocate(DType::bf16, {largest.rows.count, largest.output_columns()})),
        expert_bytes_(round_up(weight_layout().packed_bytes(largest.weight), 256)),
        weights_(random_weights(scheme, largest.weight)) {}

  void report(const std::string& name, const Matmul::Problem& problem,
              const std::vector<Candidate>& candidates) {
    const std::int64_t tokens = problem.rows.count / shape_.slots;
    const std::int64_t active = std::llround(RowSpread(problem.rows).active_experts());
    const auto draw = [&] { return random_routes(shape_, tokens, engine_, context_.device()); };
    bench::Ring<Routes> routes(draw(),
                               bench::cold_copies(active * expert_bytes_, context_.device()),
                               [&](const Routes& /*first*/) { return draw(); });

    run<Matmul>(context_, problem, next_operands(routes.front()), "cuda.fma");
    const std::vector<float> expected = sample_output(problem.rows.count);
    Context::Impl& impl = context_.impl();
    const Execution execution = impl.execution(0);
    for (const Candidate& candidate : candidates) {
      impl.runtime().fill(bytes_in(output_.slice(0, 0, problem.rows.count)), std::byte{0xFF},
                          impl.stream());
      candidate.run(next_operands(routes.front()), execution);
      const double wrong = error(sample_output(problem.rows.count), expected);
      const double seconds =
          time(routes.size(), [&] { candidate.run(next_operands(routes.next()), execution); });
      std::cout << name << ',' << shape_.experts << ',' << problem.rows.count << ',' << shape_.n
                << ',' << shape_.k << ',' << candidate.label << ',' << seconds * 1e6 << ',' << wrong
                << std::endl;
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

  /// All experts are alike, but for their place in memory.
  bench::Ring<Tensor> random_weights(const Scheme& scheme, const WeightSpec& spec) {
    const QuantizedWeight weight = quantize(random_matrix(spec.n, spec.k, 3), scheme);
    const Tensor packed = Tensor::allocate(DType::u8, {weight_layout().packed_bytes(spec)});
    weight_layout().pack({spec.scheme, canonical(weight).weight.tensors()}, bytes_in(packed));
    const Tensor one = upload(packed, context_.device());

    const std::int64_t bytes = std::max<std::int64_t>(shape_.experts, 1) * expert_bytes_;
    const auto stack = [&] {
      const Tensor experts = context_.allocate(DType::u8, {bytes});
      for (std::int64_t start = 0; start < bytes; start += expert_bytes_) {
        context_.copy(one, experts.slice(0, start, start + one.elements()));
      }
      context_.synchronize();
      return experts;
    };
    return {stack(), bench::cold_copies(bytes, context_.device()),
            [&](const Tensor& /*first*/) { return stack(); }};
  }

  [[nodiscard]] Matmul::Operands next_operands(const Routes& routes) {
    const auto* offsets = static_cast<const std::int32_t*>(routes.offsets.data());
    return {.input = {.values = as_matrix(input_, "input"),
                      .gather = static_cast<const std::int32_t*>(routes.row_tokens.data())},
            .input_scales = {.scales = static_cast<const float*>(scales_.data()),
                             .token_stride = scales_.shape()[1]},
            .weight = static_cast<const std::byte*>(weights_.next().data()),
            .output = as_matrix(output_, "output"),
            .ranges = {.starts = offsets, .ends = offsets + 1},
            .expert_bytes = expert_bytes_};
  }

  /// As `bench::seconds_per_call`, but brief enough for a thousand plans.
  double time(std::int64_t cold_calls, const std::function<void()>& call) {
    constexpr double kSampleSeconds = 1e-3;
    constexpr int kSamples = 5;
    constexpr double kRestFactor = 2;
    Context::Impl& impl = context_.impl();
    const double once = impl.runtime().time(call, impl.stream(), 1);
    const auto calls = cold_calls * std::max(1LL, std::llround(kSampleSeconds / once) / cold_calls);
    const auto sample = [&] {
      for (std::int64_t index = 0; index < calls; ++index) {
        call();
      }
    };
    const double seconds = impl.runtime().time(sample, impl.stream(), kSamples);
    std::this_thread::sleep_for(std::chrono::duration<double>(kRestFactor * kSamples * seconds));
    return seconds / static_cast<double>(calls);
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
  Shape shape_;
  std::mt19937 engine_{4};
  Tensor input_;
  Tensor scales_;
  Tensor output_;
  std::int64_t expert_bytes_;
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
std::vector<Matmul::Problem> problems_of(const Format& format, const Shape& shape,
                                         const std::vector<std::string>& token_counts) {
  const Scheme& scheme = format.scheme;
  const WeightSpec spec = {.scheme = scheme,
                           .element = scheme.weights ? scheme.weights->element : DType::bf16,
                           .n = shape.n,
                           .k = shape.k};
  const Epilogue swiglu = {.activation = Activation::silu, .gated = true};
  Matmul::Problem problem = {.rows = {.gathered = shape.up, .experts = shape.experts},
                             .weight = packed_spec(spec, format.math),
                             .input = DType::bf16,
                             .epilogue = shape.up ? swiglu : Epilogue{},
                             .output = DType::bf16,
                             .math = format.math};
  std::vector<Matmul::Problem> problems;
  for (const std::string& tokens : token_counts) {
    problem.rows.count = std::stoll(tokens) * shape.slots;
    problem.rows.sources = shape.up ? std::stoll(tokens) : 0;
    Matmul::Problem staged = problem;
    staged.gathers_first = wgmma_kernel().prefers_gathered_rows(problem);
    problems.push_back(staged.after_prologue());
  }
  return problems;
}

void tune(const std::vector<std::string>& arguments) {
  require(arguments.size() >= 2 && arguments.size() <= 4,
          "usage: tune_matmul SCHEME,... TOKENS,... [SHAPE,... [PATTERN]]");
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

  std::cout << "scheme,experts,m,n,k,configuration,microseconds,error\n";
  for (const std::string& scheme : split(arguments[0])) {
    for (const Shape& shape : shapes_named(shapes)) {
      const auto problems = problems_of(format_named(scheme), shape, split(arguments[1]));
      std::vector<Program> programs;
      for (const Matmul::Problem& problem : problems) {
        for (const Candidate& candidate : chosen_for(problem)) {
          programs.push_back(candidate.program);
        }
      }
      context.impl().runtime().load(programs);

      const auto rows = [](const Matmul::Problem& problem) { return problem.rows.count; };
      Workload workload(context, format_named(scheme).scheme, shape,
                        std::ranges::max(problems, {}, rows));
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
