#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/packed_codes.h"
#include "formats/blocks.h"
#include "model/build.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"
#include "support/thread_ranks.h"
#include "tiny_checkpoint.h"

// Real processes are compared with one in tests/python/test_parallel_*.py.
namespace narrowgauge::test {
namespace {

using Group = std::shared_ptr<Collectives>;

/// Notes which codes of each module are read.
class WatchedSource final : public WeightSource {
 public:
  explicit WatchedSource(const std::filesystem::path& folder) : files_(folder) {}

  [[nodiscard]] bool contains(const std::string& name) const override {
    return files_.contains(name);
  }
  [[nodiscard]] std::vector<std::string> names() const override { return files_.names(); }
  [[nodiscard]] DType type_of(const TensorRequest& request) const override {
    return files_.type_of(request);
  }
  [[nodiscard]] std::string locate(const std::string& name) const override { return name; }

  [[nodiscard]] Tensor read(const TensorRequest& request) const override {
    EXPECT_EQ(request.shape.size(), 1) << request.name;
    return files_.read(request);
  }

  [[nodiscard]] StoredWeight weight(const WeightRequest& request) const override {
    StoredWeight weight = files_.weight(request);
    weight.unpack = [this, module = request.module, unpack = weight.unpack](
                        const Tensor& stored, const WeightPart& part) {
      std::vector<WeightPart>& parts = parts_[module];
      if (std::ranges::count(parts, part) == 0) {
        parts.push_back(part);
      }
      return unpack(stored, part);
    };
    return weight;
  }

  [[nodiscard]] std::int64_t codes_read(const std::string& module) const {
    std::int64_t count = 0;
    for (const WeightPart& part : parts_[module]) {
      count += part.outputs.count * part.inputs.count;
    }
    return count;
  }

 private:
  Checkpoint files_;
  mutable std::map<std::string, std::vector<WeightPart>> parts_;
};

/// Of each matrix, how often the ranks together read each code.
std::map<std::string, double> reads_of_two_ranks(const TinyCheckpoint& checkpoint,
                                                 std::string_view scheme, Group Parallel::*kind) {
  const TemporaryFolder folder;
  checkpoint.write(folder);
  const std::array sources = {WatchedSource(folder.path()), WatchedSource(folder.path())};
  run_on_ranks(2, [&](const Group& group) {
    LoadOptions options = {.device = Device::cpu(), .scheme = Scheme::named(scheme), .threads = 1};
    options.parallel.*kind = group;
    const WatchedSource& source = sources.at(group->rank());
    const DecoderConfig config = read_decoder_config(read_config(folder.path()));
    std::ignore = build_model(plan_decoder(config, source, options), source, options);
  });
  std::map<std::string, double> reads;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (tensor.shape().size() == 2) {
      const std::int64_t codes = sources[0].codes_read(module) + sources[1].codes_read(module);
      reads[module] = static_cast<double>(codes) / static_cast<double>(tensor.elements());
    }
  }
  return reads;
}

TEST(SplitModel, TensorRanksTogetherReadEachWeightOnce) {
  for (const std::string_view scheme : {"none", "w8a8-int8", "w8a8-fp8-tensor", "nvfp4"}) {
    const auto reads = reads_of_two_ranks(TinyCheckpoint::llama(), scheme, &Parallel::tensor);
    EXPECT_EQ(reads.size(), 16);
    for (const auto& [module, count] : reads) {
      EXPECT_EQ(count, 1) << scheme << ' ' << module;
    }
  }
}

TEST(SplitModel, ExpertRanksTogetherReadEachExpertOnce) {
  for (const auto& [module, count] :
       reads_of_two_ranks(TinyCheckpoint::deepseek(), "w8a16", &Parallel::expert)) {
    EXPECT_EQ(count, module.find("experts") != std::string::npos ? 1 : 2) << module;
  }
}

TEST(SplitModel, UnpackingAPartTouchesOnlyItsWords) {
  // Two rows of a page each, of which the second cannot be read.
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  void* memory = mmap(nullptr, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  ASSERT_EQ(mprotect(memory, page, PROT_READ), 0);
  const std::int64_t length = page / 4;
  const Tensor words = Tensor::view(memory, DType::i32, {2, length});
  const Tensor bytes = Tensor::view(memory, DType::u8, {2, page});

  // A field of zeros is the least code.
  const auto all_are = [](float code, const Tensor& codes) {
    return std::ranges::count(values_of(codes), code) == codes.elements();
  };
  EXPECT_TRUE(all_are(-8, unpack_columns(words, {}, {{0, 1}, {0, 8 * length}})));
  EXPECT_TRUE(all_are(-8, unpack_columns(words.transposed(), {}, {{0, length}, {0, 8}})));
  EXPECT_TRUE(all_are(-8, unpack_awq_rows(words, {{0, 8}, {0, length}})));
  EXPECT_TRUE(all_are(-8, unpack_awq_rows(words.transposed(), {{0, 8 * length}, {0, 1}})));
  EXPECT_TRUE(all_are(0, unpack_row_pairs(bytes, {{0, 2}, {0, page}})));
  munmap(memory, 2 * page);
}

TEST(SplitModel, AnUnpackedPartIsThatPartOfTheWhole) {
  Random random(1);
  const Tensor words = reshaped(random.codes(DType::i8, {12, 160}), {12, 40}, DType::i32);
  const WeightPart part = {.outputs = {3, 7}, .inputs = {37, 70}};
  for (int bits = 2; bits <= 8; ++bits) {
    for (const bool padded : {false, true}) {
      const BitFields fields = {.bits = bits, .padded = padded};
      const Tensor whole = unpack_columns(words, fields, 128, fields.element());
      EXPECT_EQ(values_of(unpack_columns(words, fields, part)), values_of(part_of(whole, part)));
    }
  }
  const WeightPart rows = {.outputs = {13, 30}, .inputs = {5, 11}};
  EXPECT_EQ(values_of(unpack_awq_rows(words, rows)),
            values_of(part_of(unpack_awq_rows(words), rows)));
}

std::vector<Scheme> every_reach_of_scales() {
  std::vector<Scheme> schemes;
  for (const std::string_view name : Scheme::names()) {
    schemes.push_back({.weights = Scheme::named(name).weights});
  }
  for (const Block block : {kPerTensor, Block{16, Block::kWhole}, Block{Block::kWhole, 32}}) {
    for (const Block outer : {kPerRow, kPerTensor}) {
      schemes.push_back({.weights = Quantization{.block = block, .outer_block = outer}});
    }
  }
  schemes.push_back({.weights = Quantization{.zero_points = ZeroPoints::offset}});
  return schemes;
}

TEST(SplitModel, AShareThatIsQuantizedIsThatPartOfTheWholeWeight) {
  const Tensor floats = Random(1).tensor(DType::bf16, {300, 300});
  const StoredWeight module = {.spec = {.scheme = {}, .element = DType::bf16, .n = 300, .k = 300},
                               .location = "a weight",
                               .codes = [&] { return Tensor(floats); }};
  const std::array<Interval, 3> thirds = {{{0, 37}, {37, 219}, {256, 44}}};
  const Interval all = {0, 300};
  for (const Scheme& scheme : every_reach_of_scales()) {
    const Tensor expected = dequantize(quantize(floats, scheme));
    run_on_ranks(3, [&](const Group& group) {
      const Interval own = thirds.at(group->rank());
      for (const WeightPart part : {WeightPart{own, all}, WeightPart{all, own}}) {
        const ModuleShare share = {{part.outputs}, part.inputs, group, part.inputs != all};
        const QuantizedWeight weight = read_share(module, share, {.spec = {.scheme = scheme}});
        EXPECT_EQ(values_of(dequantize(weight)), values_of(part_of(expected, part)))
            << scheme.name();
      }
    });
  }
}

using SplitStep = DeviceTest;

TEST_P(SplitStep, MatchesOneRankAndTakesNoMemoryAfterPrepare) {
  const Tokens tokens = random_tokens(9);
  const TemporaryFolder folder;
  TinyCheckpoint::deepseek().write(folder);
  const LoadOptions whole = {
      .device = GetParam(), .scheme = Scheme::named("w8a8-int8"), .dtype = DType::f32};
  const Tensor expected = logits_of(load_model(folder.path(), whole), tokens);

  for (const auto kind : {&Parallel::tensor, &Parallel::expert, &Parallel::context}) {
    run_on_ranks(2, [&](const Group& group) {
      LoadOptions options = whole;
      options.parallel.*kind = group;
      const Model model = load_model(folder.path(), options);
      CountingContext counting(GetParam());
      const Tensor logits = counting.context.allocate(DType::f32, expected.shape());
      KvCache cache = model.make_cache({.tokens = 9});
      model.prepare(counting.context, cache, {.tokens = 5, .logits = LogitRows::all});
      const int prepared = counting.allocations;

      for (const Interval rows : {Interval{0, 3}, Interval{3, 1}, Interval{4, 5}}) {
        const Batch batch = {.sequences = {{0, std::span(tokens).subspan(rows.first, rows.count)}},
                             .logits = LogitRows::all};
        model.step(counting.context, batch, cache, logits.slice(0, rows.first, rows.end()));
      }
      counting.context.synchronize();
      EXPECT_EQ(counting.allocations, prepared);
      // A last bit may tip a code.
      EXPECT_LT(relative_error(transfer(logits, Device::cpu()), expected), 0.02);
    });
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(SplitStep);

}  // namespace
}  // namespace narrowgauge::test
