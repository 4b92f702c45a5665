#include "backends/cuda/gpu_runtime.h"

#include <algorithm>
#include <map>

#include "backends/cuda/gpu.h"
#include "backends/cuda/graph.h"
#include "backends/cuda/kernels/read_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/recording.h"

namespace narrowgauge::cuda {
namespace {

bool is_capturing(Stream stream) {
  CaptureStatus status = CaptureStatus::none;
  driver().capture_status(stream, &status);
  return status != CaptureStatus::none;
}

class GpuRuntime final : public Runtime {
 public:
  explicit GpuRuntime(Gpu& gpu) : gpu_(gpu) {}

  [[nodiscard]] const Hardware& hardware() const override { return gpu_.hardware(); }

  [[nodiscard]] std::int64_t free_bytes() const override {
    const ContextScope scope(gpu_.context());
    std::size_t free = 0;
    std::size_t total = 0;
    driver().memory_info(&free, &total);
    return static_cast<std::int64_t>(free);
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes) override {
    constexpr std::int64_t kMebibyte = 1 << 20;
    const ContextScope scope(gpu_.context());
    void* memory = nullptr;
    const Status status = driver().allocate.unchecked(&memory, std::max<std::int64_t>(bytes, 1));
    if (status == Status::out_of_memory) {
      throw DeviceError(concat("cuda: out of memory: ", ceil_div(bytes, kMebibyte),
                               " MiB more are needed, and the ", hardware().name, " has ",
                               free_bytes() / kMebibyte, " MiB free"));
    }
    if (status != Status::success) {
      throw DeviceError(concat("cuda: allocating ", bytes, " bytes failed: ", describe(status)));
    }
    return own(memory, driver().free);
  }

  [[nodiscard]] std::shared_ptr<void> make_stream() override {
    constexpr unsigned kOrderedWithDefaultStream = 0;
    const ContextScope scope(gpu_.context());
    Stream stream = nullptr;
    driver().create_stream(&stream, kOrderedWithDefaultStream);
    return own(stream, driver().destroy_stream);
  }

  void copy(std::span<const std::byte> source, std::byte* destination, Stream stream) override {
    if (source.empty()) {
      return;
    }
    const ContextScope scope(gpu_.context());
    const MemoryType type{pointer_attribute(source.data(), PointerAttribute::memory_type)};
    if (type == MemoryType::pageable || type == MemoryType::pinned) {
      require(!is_capturing(stream),
              "cuda: a copy from the host, such as Model::step makes, cannot be captured in a "
              "graph: a replay would read memory that has since been freed or reused");
    }
    Recording::note_other_work();
    driver().copy(destination, source.data(), source.size(), stream);
    // The driver has taken its own copy of pageable memory by now, without waiting for the stream
    // if there is little of it. Pinned memory it reads only when the copy's turn comes.
    if (type == MemoryType::pinned) {
      driver().synchronize(stream);
    }
  }

  void fill(std::span<std::byte> memory, std::byte value, Stream stream) override {
    if (memory.empty()) {
      return;
    }
    const ContextScope scope(gpu_.context());
    Recording::note_other_work();
    driver().fill(memory.data(), std::to_integer<unsigned char>(value), memory.size(), stream);
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(gpu_.context());
    driver().synchronize(stream);
  }

  void load(std::span<const Program> programs) override { gpu_.load(programs); }

  [[nodiscard]] Replay record(const std::function<void()>& work) override {
    const ContextScope scope(gpu_.context());
    Recording recording;
    work();
    std::optional<Graph> graph = recording.finish();
    if (!graph) {
      return nullptr;
    }
    return [context = gpu_.context(), graph = std::move(*graph)](Stream stream) {
      const ContextScope replay_scope(context);
      graph.replay(stream);
    };
  }

  [[nodiscard]] double time(const std::function<void()>& work, Stream stream,
                            int repeats) override {
    // `work` may call `read`, which its caller has no way to prepare.
    load(std::array{read_program()});
    const ContextScope scope(gpu_.context());
    return Graph(work, stream).median_seconds(stream, repeats);
  }

  void read(std::span<const std::byte> memory, const Execution& execution) override {
    using device::ReadParams;
    const ReadParams params = {
        .memory = memory.data(),
        .loads = std::ssize(memory) / ReadParams::kLoadBytes,
        .zero = execution.counters,
    };
    if (params.loads > 0) {
      const Grid grid = {.x = ceil_div(params.loads, ReadParams::kLoadsPerBlock)};
      launch(read_program(), {.grid = grid}, &params, execution);
    }
  }

 private:
  /// The deleter ignores failure: at exit the driver may have shut down first.
  [[nodiscard]] std::shared_ptr<void> own(void* handle, const Driver::Call<void*>& release) const {
    return {handle, [context = gpu_.context(), &release](void* owned) {
              const ContextScope scope(context);
              release.unchecked(owned);
            }};
  }

  Gpu& gpu_;
};

}  // namespace

Runtime& gpu_runtime(int index) {
  static std::mutex mutex;
  // Never destroyed, like the cards.
  static auto& runtimes = *new std::map<int, GpuRuntime>;
  const std::scoped_lock lock(mutex);
  return runtimes.try_emplace(index, Gpu::at(index)).first->second;
}

Program read_program() {
  return {.header = "read.cuh", .kernel = "Read", .constants = {}};
}

}  // namespace narrowgauge::cuda
