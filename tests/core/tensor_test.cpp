#include "narrowgauge/tensor.h"

#include <array>
#include <atomic>

#include "core/check.h"
#include "core/host_memory.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Values = std::vector<float>;

TEST(DTypes, NamesRoundTrip) {
  using enum DType;
  for (const DType type : {f32, f16, bf16, e4m3, i8, i4, u8, i32, i64}) {
    EXPECT_EQ(dtype_named(name_of(type)), type);
  }
  EXPECT_EQ(name_of(e4m3), "float8_e4m3fn");
  EXPECT_EQ(bit_width(i4), 4);
  EXPECT_REFUSED(dtype_named("float64"), "unknown dtype 'float64'; choose from float32, float16");
}

TEST(Devices, ParseTheirNames) {
  EXPECT_EQ(Device::named("cpu"), Device::cpu());
  EXPECT_EQ(Device::named("reference").name(), "reference");
  EXPECT_EQ(Device::named("cuda").name(), "cuda:0");
  EXPECT_EQ(Device::named("cuda:12"), Device::cuda(12));
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "cpu:0"}) {
    EXPECT_REFUSED(Device::named(name), "unknown device");
  }
}

TEST(Tensors, AreDenseByDefaultWithInt4RowsOnWholeBytes) {
  EXPECT_EQ(Tensor::allocate(DType::f16, {2, 3, 5}).strides(), Shape({15, 5, 1}));
  EXPECT_EQ(Tensor::allocate(DType::i4, {2, 3, 5}).strides(), Shape({18, 6, 1}));
  EXPECT_EQ(dense_bytes(DType::i4, {2, 3, 5}), 18);
  EXPECT_EQ(dense_bytes(DType::i64, {}), 8);
  EXPECT_EQ(dense_bytes(DType::f32, {3, 0, 2}), 0);
}

TEST(Tensors, SliceAndTransposeWithoutCopying) {
  const Tensor tensor = tensor_of(DType::f32, {2, 3}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(values_of(tensor.slice(1, 1, 3)), Values({1, 2, 4, 5}));
  EXPECT_EQ(values_of(tensor.transposed().slice(0, 1, 3)), Values({1, 4, 2, 5}));
  EXPECT_EQ(tensor.slice(0, 1, 2).data(), static_cast<float*>(tensor.data()) + 3);
  EXPECT_EQ(tensor.slice(0, 2, 2).elements(), 0);
}

TEST(Tensors, KeepTheirOwnerAlive) {
  auto owner = std::make_shared<std::array<float, 4>>();
  const std::weak_ptr<void> watcher = owner;
  std::optional<Tensor> part =
      Tensor::view(owner->data(), DType::f32, {4}, {.owner = owner}).slice(0, 1, 2);
  owner.reset();
  EXPECT_FALSE(watcher.expired());
  part.reset();
  EXPECT_TRUE(watcher.expired());
}

TEST(Tensors, RefuseImpossibleShapes) {
  const Tensor tensor = Tensor::allocate(DType::i4, {2, 6});
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  EXPECT_REFUSED(Tensor::allocate(DType::f32, {2, -1}), "must not be negative, got [2, -1]");
  EXPECT_REFUSED(Tensor::allocate(DType::f32, {kHuge, 0, kHuge}), "too large");
  EXPECT_REFUSED(Tensor::view(nullptr, DType::f32, {2}), "null");
  EXPECT_REFUSED(Tensor::view(tensor.data(), DType::u8, {2, 3}, {.strides = {1}}),
                 "one stride per axis");
  EXPECT_REFUSED(Tensor::view(tensor.data(), DType::u8, {kHuge}, {.strides = {kHuge}}),
                 "too large");
  EXPECT_REFUSED(tensor.slice(2, 0, 1), "no axis 2");
  EXPECT_REFUSED(tensor.slice(1, 4, 7), "[4, 7) is not within");
  EXPECT_REFUSED(tensor.slice(1, 1, 3), "whole byte");
  EXPECT_REFUSED(Tensor::allocate(DType::f32, {3}).transposed(), "two axes");
}

TEST(AsMatrix, FlattensLeadingAxesThatAmountToOneStride) {
  const Tensor tensor = Tensor::allocate(DType::f32, {2, 3, 8});
  EXPECT_EQ(as_matrix(tensor.slice(2, 1, 4), "x").row_bytes, 32);
  EXPECT_EQ(as_matrix(tensor.slice(1, 2, 3), "x").row_bytes, 96);
  EXPECT_TRUE(is_dense(tensor.slice(0, 1, 2)));
  EXPECT_FALSE(is_dense(tensor.slice(2, 0, 4)));
  EXPECT_REFUSED(as_matrix(tensor.slice(1, 0, 2), "x"), "x must have contiguous rows");
  EXPECT_REFUSED(as_matrix(tensor.transposed(), "x"), "with strides [24, 1, 8]");
}

TEST(AsMatrix, IgnoresTheStridesOfUnitAxes) {
  const std::array<float, 6> data = {};
  EXPECT_TRUE(
      is_dense(Tensor::view(data.data(), DType::f32, {1, 2, 1, 3}, {.strides = {77, 3, 0, 1}})));
  EXPECT_TRUE(is_dense(Tensor::view(data.data(), DType::f32, {6, 1}, {.strides = {1, 9}})));
}

TEST(HostMemory, IsAlignedAndToHugePagesWhenLarge) {
  constexpr std::int64_t kHugePage = std::int64_t{2} << 20;
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(allocate_host(1).get()) % 256, 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(allocate_host(kHugePage + 1).get()) % kHugePage, 0);
  EXPECT_GT(available_host_bytes(), kHugePage);
}

TEST(ParallelFor, VisitsEachItemOnce) {
  std::vector<std::atomic<int>> visits(1001);
  parallel_for({.items = std::ssize(visits), .item_cost = 1 << 16, .threads = 3},
               [&](std::int64_t item) { ++visits[item]; });
  for (const std::atomic<int>& count : visits) {
    ASSERT_EQ(count, 1);
  }
}

TEST(ParallelFor, PassesOnTheExceptionOfTheLowestItem) {
  const auto body = [](std::int64_t item) { require(item < 500, "item ", item); };
  EXPECT_REFUSED(parallel_for({.items = 1000, .item_cost = 1 << 20, .threads = 3}, body),
                 "item 500");
}

}  // namespace
}  // namespace narrowgauge::test
