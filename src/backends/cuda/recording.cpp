#include "backends/cuda/recording.h"

#include <span>

namespace narrowgauge::cuda {
namespace {

Recording*& current_recording() {
  thread_local Recording* recording = nullptr;
  return recording;
}

}  // namespace

Recording::Recording() {
  GraphHandle graph = nullptr;
  driver().create_graph(&graph, 0);
  graph_ = own(graph, driver().destroy_graph);
  current_recording() = this;
}

Recording::~Recording() {
  current_recording() = nullptr;
}

void Recording::note_launch(const LaunchConfig& config, FunctionHandle function,
                            const void* params) {
  if (Recording* recording = current_recording()) {
    recording->add(config, function, params);
  }
}

void Recording::note_other_work() {
  if (Recording* recording = current_recording()) {
    recording->is_complete_ = false;
  }
}

std::optional<Graph> Recording::finish() const {
  return is_complete_ && last_ != nullptr ? std::optional(Graph(graph_.get())) : std::nullopt;
}

void Recording::add(const LaunchConfig& config, FunctionHandle function, const void* params) {
  const KernelNode kernel = {.function = function,
                             .grid = config.grid,
                             .block = config.block,
                             .shared_bytes = config.shared_bytes,
                             .params = &params};
  GraphNodeHandle node = nullptr;
  driver().add_kernel_node(&node, graph_.get(), nullptr, 0, &kernel);

  GraphEdge edge;
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    if (attribute.id == LaunchAttribute::Id::programmatic_serialization) {
      edge = GraphEdge::programmatic();
    } else {
      driver().set_node_attribute(node, attribute.id, attribute.value.data());
    }
  }
  if (last_ != nullptr) {
    driver().add_edges(graph_.get(), &last_, &node, &edge, 1);
  }
  last_ = node;
}

}  // namespace narrowgauge::cuda
