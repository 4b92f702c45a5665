#include "backends/cuda/graph.h"

#include <algorithm>
#include <vector>

namespace narrowgauge::cuda {
namespace {

std::shared_ptr<OpaqueGraph> capture(const std::function<void()>& work, Stream stream) {
  GraphHandle graph = nullptr;
  driver().begin_capture(stream, CaptureMode::thread_local_checks);
  try {
    work();
  } catch (...) {
    // The stream is of no use until its capture ends.
    if (driver().end_capture.unchecked(stream, &graph) == Status::success) {
      driver().destroy_graph.unchecked(graph);
    }
    throw;
  }
  driver().end_capture(stream, &graph);
  return own(graph, driver().destroy_graph);
}

std::shared_ptr<OpaqueEvent> make_event() {
  EventHandle event = nullptr;
  driver().create_event(&event, 0);
  return own(event, driver().destroy_event);
}

}  // namespace

Graph::Graph(const std::function<void()>& work, Stream stream)
    : Graph(capture(work, stream).get()) {}

Graph::Graph(GraphHandle nodes) {
  ExecutableGraphHandle executable = nullptr;
  driver().instantiate_graph(&executable, nodes, 0);
  executable_ = own(executable, driver().destroy_executable_graph);
}

void Graph::replay(Stream stream) const {
  driver().launch_graph(executable_.get(), stream);
}

double Graph::median_seconds(Stream stream, int repeats) const {
  require(repeats > 0, "time: repeats must be positive, got ", repeats);
  std::vector<std::shared_ptr<OpaqueEvent>> ends(repeats + 1);
  std::ranges::generate(ends, make_event);

  // All replays are queued at once, so that the device does not wait for the host between them.
  for (const auto& end : ends) {
    replay(stream);
    driver().record_event(end.get(), stream);
  }
  driver().synchronize(stream);

  std::vector<float> milliseconds(repeats);
  for (int index = 0; index < repeats; ++index) {
    driver().elapsed_milliseconds(&milliseconds[index], ends[index].get(), ends[index + 1].get());
  }
  std::ranges::sort(milliseconds);
  return 1e-3 * milliseconds[repeats / 2];
}

}  // namespace narrowgauge::cuda
