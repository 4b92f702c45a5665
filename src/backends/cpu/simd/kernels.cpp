#include "backends/cpu/simd/kernels.h"

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

void read_lines(const std::byte* lines, std::int64_t bytes) {
  Ints seen = splat(0);
  for (std::int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    prefetch(lines + offset, kPrefetchDistance, kCacheLine);
    // One load brings in the whole line.
    seen ^= load(reinterpret_cast<const std::int32_t*>(lines + offset));
  }
  [[maybe_unused]] const volatile std::int32_t used = hn::GetLane(hn::SumOfLanes(kI32, seen));
}

void read_memory(std::span<const std::byte> memory, int threads) {
  constexpr std::int64_t kTaskBytes = 1 << 16;
  const std::int64_t bytes = std::ssize(memory) / kCacheLine * kCacheLine;
  parallel_stream(threads, ceil_div(bytes, kTaskBytes), [&](std::int64_t task) {
    read_lines(memory.data() + task * kTaskBytes, std::min(kTaskBytes, bytes - task * kTaskBytes));
  });
}

}  // namespace

const Routines& routines() {
  static const std::array prologues = {&prologue()};
  static const std::array matmuls = {&matmul_few_rows(), &matmul_many_rows()};
  static const std::array cache_appends = {&cache_append()};
  static const std::array attentions = {&attention_decode(), &attention_prefill()};
  static const std::array embeddings = {&embedding()};
  static const std::array samplings = {&sampling()};
  static const Routines all = {
      .kernel_lists = {prologues, matmuls, cache_appends, attentions, embeddings, samplings},
      .read = read_memory};
  return all;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
