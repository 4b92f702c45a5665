#include "ops/trial.h"

#include <algorithm>
#include <set>
#include <utility>

#include "support/devices.h"

namespace narrowgauge::test {
namespace {

/// The cases of one operation on one device.
struct Table {
  Device device;
  std::vector<TableEntry> entries;
  bool compiled = false;

  [[nodiscard]] std::string test_name(const TableEntry& entry) const {
    return label_of(device) + "_" + entry.name;
  }
};

/// Compiles for all the selected cases at once, and so in parallel.
void compile_selected(const Table& table) {
  const testing::TestSuite& suite = *testing::UnitTest::GetInstance()->current_test_suite();
  std::set<std::string> selected;
  for (int i = 0; i < suite.total_test_count(); ++i) {
    if (suite.GetTestInfo(i)->should_run()) {
      selected.insert(suite.GetTestInfo(i)->name());
    }
  }
  const Hardware hardware = Hardware::of(table.device);
  Preparation preparation(hardware);
  for (const TableEntry& entry : table.entries) {
    if (selected.contains(table.test_name(entry))) {
      entry.prepare(preparation, hardware);
    }
  }
  Context context(table.device);
  preparation.finish(context);
}

void expect_same_bits(const Outputs& first, const Outputs& second, std::string_view difference) {
  for (std::size_t i = 0; i < first.size(); ++i) {
    EXPECT_TRUE(std::ranges::equal(bytes_in(first[i]), bytes_in(second[i])))
        << difference << " changed the bits of output " << i;
  }
}

Outputs run_twice(const Trial& trial, Rig& rig) {
  Outputs first = trial.run(rig);
  trial.check(first, rig.device());
  expect_same_bits(first, trial.run(rig), "a second run");
  return first;
}

class TableTest : public testing::Test {
 public:
  TableTest(Table& table, const TableEntry& entry) : table_(table), entry_(entry) {}

 protected:
  void SetUp() override { require_device(table_.device); }

  void TestBody() override {
    if (!std::exchange(table_.compiled, true)) {
      compile_selected(table_);
    }
    const std::vector<std::string_view> kernels = entry_.kernels(Hardware::of(table_.device));
    ASSERT_FALSE(kernels.empty()) << "no kernel accepts the case";
    const std::unique_ptr<Trial> trial = entry_.make_trial();

    // Five threads split few sizes evenly, whatever the machine has.
    const std::vector<int> thread_counts =
        table_.device.is_host() ? std::vector{1, 5} : std::vector{0};
    for (const std::string_view kernel : kernels) {
      std::vector<Outputs> runs;
      for (const int threads : thread_counts) {
        SCOPED_TRACE(threads == 0 ? concat("kernel ", kernel)
                                  : concat("kernel ", kernel, ", threads ", threads));
        Rig rig(table_.device, kernel, threads);
        runs.push_back(run_twice(*trial, rig));
        expect_same_bits(runs.front(), runs.back(), "the number of threads");
      }
    }
  }

 private:
  Table& table_;
  const TableEntry& entry_;
};

}  // namespace

void register_entries(const char* suite, const std::vector<TableEntry>& entries) {
  for (const Device device : {Device::cpu(), Device::cuda()}) {
    const auto table = std::make_shared<Table>(Table{.device = device, .entries = entries});
    for (const TableEntry& entry : table->entries) {
      testing::RegisterTest(suite, table->test_name(entry).c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [table, &entry] { return new TableTest(*table, entry); });
    }
  }
}

}  // namespace narrowgauge::test
