#include "backends/cpu/simd/kernels.h"

#include "backends/cpu/factor_rows.h"
#include "backends/cpu/instruction_set.h"
#include "backends/cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A core reads faster from a few places at once than from one, and without software prefetch.
constexpr std::int64_t kReadStreams = 4;

/// `memory` is a whole number of cache lines for each stream.
void read_streams(std::span<const std::byte> memory) {
  const std::int64_t stream_bytes = std::ssize(memory) / kReadStreams;
  Ints seen = splat(0);
  for (std::int64_t offset = 0; offset < stream_bytes; offset += sizeof(Ints)) {
    for (std::int64_t stream = 0; stream < kReadStreams; ++stream) {
      seen ^= load(reinterpret_cast<const std::int32_t*>(&memory[stream * stream_bytes + offset]));
    }
  }
  [[maybe_unused]] const volatile std::int32_t used = hn::GetLane(hn::SumOfLanes(kI32, seen));
}

void read_memory(std::span<const std::byte> memory, int threads) {
  constexpr std::int64_t kUnit = kReadStreams * kCacheLine;
  const std::int64_t units = std::ssize(memory) / kUnit;
  parallel_for(threads, threads, [&](std::int64_t task, int /*thread*/) {
    const std::int64_t begin = units * task / threads;
    const std::int64_t end = units * (task + 1) / threads;
    read_streams(memory.subspan(begin * kUnit, (end - begin) * kUnit));
  });
}

}  // namespace

const Routines& routines() {
  static const std::array prologues = {&prologue()};
  static const std::array matmuls = {&matmul_int8_blocks(), &matmul_few_rows(),
                                     &matmul_many_rows()};
  static const std::array cache_appends = {&cache_append()};
  static const std::array attentions = {&attention_decode(), &attention_prefill()};
  static const std::array embeddings = {&embedding()};
  static const std::array samplings = {&sampling()};
  static const std::array quantizers = {&block_quantize()};
  static const std::array dequantizers = {&block_dequantize()};
  static const std::array group_norms = {&group_norm()};
  static const std::array cache_moves = {&cache_move()};
  static const std::array routes = {&route()};
  static const std::array narrowings = {&narrow_routes()};
  static const std::array combines = {&combine()};
  static const std::array measures = {&measure_columns()};
  static const std::array products = {&add_products()};
  static const std::array gathers = {&gather_symmetric()};
  static const std::array factorings = {&factor_rows()};
  static const std::array scorings = {&score_rounding()};
  static const std::array roundings = {&round_inputs()};
  static const Routines all = {
      .kernel_lists = {prologues, matmuls, cache_appends, attentions, embeddings, samplings,
                       quantizers, dequantizers, group_norms, cache_moves, routes, narrowings,
                       combines, measures, products, gathers, factorings, scorings, roundings},
      .read = read_memory};
  return all;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
