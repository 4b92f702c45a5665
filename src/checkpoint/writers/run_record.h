#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/writers/checkpoint_writer.h"

namespace narrowgauge {

/// All that decides a run's result, a line each, for `Staging` to hold against a later run.
[[nodiscard]] std::string record_of_run(const std::filesystem::path& source,
                                        const OutputPlan& plan);

}  // namespace narrowgauge
