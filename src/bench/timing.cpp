#include "bench/timing.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "layers/context_impl.h"
#include "model/random_model.h"

namespace narrowgauge::bench {
namespace {

/// Four times the L2 cache of an H100.
constexpr std::int64_t kColdGpuBytes = std::int64_t{200} << 20;
/// A server's L3 cache alone can have 300 MB.
constexpr std::int64_t kColdHostBytes = 1'000'000'000;
constexpr std::int64_t kMaxCopies = 1024;
constexpr int kSamples = 9;
/// Enough for the launch of the graph itself not to show.
constexpr std::int64_t kMinGraphCalls = 12;
/// A GPU at its power limit slows down, so each measurement would otherwise pay for the one before.
constexpr double kRestFactor = 4;
constexpr double kHostSampleSeconds = 0.02;

/// A graph replays the same operands, so it has to go round them all. The host carries on round
/// the ring from one sample to the next, and needs only enough calls to steady the clock.
std::int64_t calls_per_sample(Context& context, std::int64_t copies,
                              const std::function<void()>& call) {
  if (!context.device().is_host()) {
    return copies * std::max<std::int64_t>(1, kMinGraphCalls / copies);
  }
  const double seconds = context.impl().runtime().time(call, context.impl().stream(), 1);
  return static_cast<std::int64_t>(std::ceil(kHostSampleSeconds / std::max(seconds, 1e-6)));
}

}  // namespace

void check_size(std::string_view what, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 31;
  require(rows > 0 && columns > 0 && rows <= kMaxElements / columns, "bench: ", what,
          " must have 1 to 2^31 elements, but is ", rows, " x ", columns);
}

Tensor random_input(std::int64_t rows, std::int64_t columns, DType dtype, Device device) {
  constexpr std::uint64_t kSeed = 3;
  constexpr std::int64_t kAlignedColumns = 16;
  const Tensor values = random_matrix(rows, round_up(columns, kAlignedColumns), kSeed);
  return upload(convert(values, dtype), device);
}

Tensor touched(Context& context, Tensor tensor) {
  context.impl().runtime().fill(bytes_in(tensor), std::byte{0x5A}, context.impl().stream());
  return tensor;
}

std::int64_t cold_copies(std::int64_t bytes, Device device) {
  require(bytes > 0, "bench: an operand must have a positive size, but has ", bytes, " bytes");
  const std::int64_t cold_bytes = device.is_host() ? kColdHostBytes : kColdGpuBytes;
  return std::clamp<std::int64_t>(ceil_div(cold_bytes, bytes), 2, kMaxCopies);
}

double seconds_per_call(Context& context, std::int64_t copies, const std::function<void()>& call) {
  call();
  context.synchronize();
  const std::int64_t calls = calls_per_sample(context, copies, call);
  const auto sample = [&] {
    for (std::int64_t index = 0; index < calls; ++index) {
      call();
    }
  };
  const double seconds = context.impl().runtime().time(sample, context.impl().stream(), kSamples);
  if (!context.device().is_host()) {
    std::this_thread::sleep_for(std::chrono::duration<double>(kRestFactor * kSamples * seconds));
  }
  return seconds / static_cast<double>(calls);
}

double read_seconds(Context& context, std::int64_t bytes) {
  Runtime& runtime = context.impl().runtime();
  const auto filled = [&] { return touched(context, context.allocate(DType::u8, {bytes})); };
  Ring<Tensor> buffers(filled(), cold_copies(bytes, context.device()),
                       [&](const Tensor& /*first*/) { return filled(); });
  const Execution execution = context.impl().execution(0);
  return seconds_per_call(context, buffers.size(),
                          [&] { runtime.read(bytes_in(buffers.next()), execution); });
}

}  // namespace narrowgauge::bench
