// Times GPTQ on the weights of one decoder block, without the forward passes: gathering the four
// Hessians, factorising them, and rounding. The default is Llama 3 70B with 128 x 2048 tokens.
//
//   benchmark_gptq_layer DEVICE [SCHEME [HIDDEN INTERMEDIATE KEY_VALUE SAMPLES TOKENS]]

#include <chrono>
#include <cstdio>
#include <exception>
#include <random>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/parallel.h"
#include "formats/selection.h"
#include "layers/context_impl.h"
#include "quantize/methods/gptq.h"

namespace narrowgauge {
namespace {

struct Settings {
  Scheme scheme = Scheme::named("w4a16");
  std::int64_t hidden = 8192;
  std::int64_t intermediate = 28672;
  std::int64_t key_value = 1024;
  std::int64_t samples = 128;
  std::int64_t tokens = 2048;
};

/// The weights that read one input.
struct Readers {
  const char* name;
  std::int64_t inputs;
  std::vector<std::int64_t> channels;
};

Settings settings_of(const std::vector<std::string>& arguments) {
  require(arguments.size() == 1 || arguments.size() == 2 || arguments.size() == 7,
          "expected DEVICE [SCHEME [HIDDEN INTERMEDIATE KEY_VALUE SAMPLES TOKENS]]");
  Settings settings;
  if (arguments.size() > 1) {
    settings.scheme = Scheme::named(arguments[1]);
  }
  if (arguments.size() > 2) {
    settings.hidden = std::stoll(arguments[2]);
    settings.intermediate = std::stoll(arguments[3]);
    settings.key_value = std::stoll(arguments[4]);
    settings.samples = std::stoll(arguments[5]);
    settings.tokens = std::stoll(arguments[6]);
  }
  return settings;
}

Tensor random_matrix(DType dtype, std::int64_t rows, std::int64_t columns) {
  Tensor matrix = Tensor::allocate(dtype, {rows, columns});
  parallel_for({.items = rows, .item_cost = columns}, [&](std::int64_t row) {
    std::mt19937 engine(row);
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::vector<float> values(columns);
    std::ranges::generate(values, [&] { return uniform(engine); });
    store_row(matrix, row, values);
  });
  return matrix;
}

template <class Work>
double seconds_of(Context& context, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  context.synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Prints a row of the table, and returns its total.
double time_readers(Context& context, const Settings& settings, const Readers& readers) {
  const DType dtype = context.device().is_host() ? DType::f32 : DType::bf16;
  const Tensor sample =
      upload(random_matrix(dtype, settings.tokens, readers.inputs), context.device());
  InputStatistics statistics(context, readers.inputs, InputStatistics::Detail::hessian);
  const double gathering = seconds_of(context, [&] {
    for (std::int64_t index = 0; index < settings.samples; ++index) {
      statistics.add(sample);
    }
  });

  std::optional<Gptq> gptq;
  const double factorising = seconds_of(context, [&] { gptq.emplace(statistics); });

  double rounding = 0;
  for (const std::int64_t channels : readers.channels) {
    const WeightJob job = {.weight = random_matrix(DType::bf16, channels, readers.inputs),
                           .scheme = settings.scheme};
    rounding += seconds_of(context, [&] { static_cast<void>(gptq->quantize(job)); });
  }
  std::printf("%-10s %8.3f s %11.3f s %8.3f s\n", readers.name, gathering, factorising, rounding);
  return gathering + factorising + rounding;
}

void run(const std::vector<std::string>& arguments) {
  const Settings settings = settings_of(arguments);
  const auto& [scheme, hidden, intermediate, key_value, samples, tokens] = settings;
  Context context(Device::named(arguments[0]));
  std::printf("%-10s %10s %13s %10s\n", "", "Hessian", "Factorisation", "Rounding");
  double total = 0;
  for (const Readers& readers :
       {Readers{"q, k, v", hidden, {hidden, key_value, key_value}}, Readers{"o", hidden, {hidden}},
        Readers{"gate, up", hidden, {intermediate, intermediate}},
        Readers{"down", intermediate, {hidden}}}) {
    total += time_readers(context, settings, readers);
  }
  std::printf("%.2f s in all, on %s\n", total, context.impl().hardware().name.c_str());
}

}  // namespace
}  // namespace narrowgauge

int main(int count, char** arguments) {
  try {
    narrowgauge::run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
