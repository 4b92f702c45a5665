#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ops/rig.h"

namespace narrowgauge::test {

using Outputs = std::vector<Tensor>;

/// The data of one case, and what the reference makes of it.
class Trial {
 public:
  virtual ~Trial() = default;

  [[nodiscard]] virtual Outputs run(Rig& rig) const = 0;
  virtual void check(const Outputs& outputs, Device device) const = 0;
};

/// A case of any operation.
struct TableEntry {
  std::string name;
  std::function<std::vector<std::string_view>(const Hardware&)> kernels;
  std::function<void(Preparation&, const Hardware&)> prepare;
  std::function<std::unique_ptr<Trial>()> make_trial;
};

/// Registers the tests `suite.cpu_NAME` and `suite.cuda_NAME` for each entry.
void register_entries(const char* suite, const std::vector<TableEntry>& entries);

/// `OpTrial` is a `Trial` that is built from a case. The result only serves to initialise a global.
template <class OpTrial, class Case>
bool register_table(const char* suite, const std::vector<Case>& table) {
  std::vector<TableEntry> entries;
  entries.reserve(table.size());
  for (const Case& entry : table) {
    const auto kernels = [&entry](const Hardware& hardware) {
      return accepting_kernels<typename Case::Op>(entry.problem, hardware);
    };
    const auto prepare = [&entry](Preparation& preparation, const Hardware& hardware) {
      prepare_case(preparation, entry, hardware);
    };
    const auto make_trial = [&entry] { return std::unique_ptr<Trial>(new OpTrial(entry)); };
    entries.push_back(
        {.name = entry.name, .kernels = kernels, .prepare = prepare, .make_trial = make_trial});
  }
  register_entries(suite, entries);
  return true;
}

}  // namespace narrowgauge::test
