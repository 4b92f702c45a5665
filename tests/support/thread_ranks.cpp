#include "support/thread_ranks.h"

#include <condition_variable>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/context_impl.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

/// Where the ranks leave host tensors for each other.
class Meeting {
 public:
  explicit Meeting(std::int64_t ranks) : arriving_(ranks, Tensor::allocate(DType::u8, {0})) {}

  [[nodiscard]] std::int64_t ranks() const { return std::ssize(arriving_); }

  /// Waits for every rank's.
  [[nodiscard]] std::vector<Tensor> meet(std::int64_t rank, const Tensor& own) {
    std::unique_lock lock(mutex_);
    const std::int64_t round = rounds_;
    arriving_[rank] = own;
    if (++arrived_ == ranks()) {
      met_ = arriving_;
      arrived_ = 0;
      ++rounds_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return rounds_ > round || someone_left_; });
    require<DeviceError>(rounds_ > round, "a rank has left the group");
    return met_;
  }

  void leave(const std::exception_ptr& error) {
    const std::lock_guard lock(mutex_);
    someone_left_ = true;
    first_error_ = first_error_ ? first_error_ : error;
    changed_.notify_all();
  }

  [[nodiscard]] std::exception_ptr first_error() const { return first_error_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Tensor> arriving_;
  std::vector<Tensor> met_;
  std::int64_t arrived_ = 0;
  std::int64_t rounds_ = 0;
  bool someone_left_ = false;
  std::exception_ptr first_error_;
};

class ThreadCollectives final : public Collectives {
 public:
  ThreadCollectives(std::shared_ptr<Meeting> meeting, std::int64_t rank)
      : meeting_(std::move(meeting)), rank_(rank) {}

  [[nodiscard]] std::int64_t rank() const override { return rank_; }
  [[nodiscard]] std::int64_t ranks() const override { return meeting_->ranks(); }

  void all_reduce(const Tensor& values, Stream stream) override {
    std::vector<float> sums(values.elements());
    for (const Tensor& part : meet(values, stream)) {
      const std::vector<float> terms = values_of(part);
      for (std::size_t index = 0; index < sums.size(); ++index) {
        sums[index] += terms[index];
      }
    }
    write(tensor_of(values.dtype(), values.shape(), sums), values, stream);
  }

  void all_gather(const Tensor& part, const Tensor& parts, Stream stream) override {
    const std::vector<Tensor> all = meet(part, stream);
    for (std::int64_t peer = 0; peer < ranks(); ++peer) {
      write(all[peer], entry(parts, peer), stream);
    }
  }

  void all_to_all(const Tensor& sent, const Tensor& received, Stream stream) override {
    const std::vector<Tensor> all = meet(sent, stream);
    for (std::int64_t peer = 0; peer < ranks(); ++peer) {
      write(entry(all[peer], rank_), entry(received, peer), stream);
    }
  }

 private:
  [[nodiscard]] std::vector<Tensor> meet(const Tensor& own, Stream stream) const {
    require(is_dense(own), "an exchange takes dense tensors");
    runtime_of(own.device()).synchronize(stream);
    return meeting_->meet(rank_, transfer(own, Device::cpu()));
  }

  [[nodiscard]] Tensor entry(const Tensor& entries, std::int64_t peer) const {
    require(entries.shape().at(0) == ranks(), "expected an entry for each rank, got ",
            entries.shape());
    return entries.slice(0, peer, peer + 1);
  }

  static void write(const Tensor& host, const Tensor& destination, Stream stream) {
    const std::span<const std::byte> bytes = bytes_in(host);
    require(bytes.size() == bytes_in(destination).size(), "the ranks disagree: ", host.shape(),
            " was sent for ", destination.shape());
    if (!bytes.empty()) {
      runtime_of(destination.device()).copy(bytes, bytes_in(destination).data(), stream);
    }
  }

  std::shared_ptr<Meeting> meeting_;
  std::int64_t rank_;
};

}  // namespace

void run_on_ranks(std::int64_t ranks, const RankWork& work) {
  const auto meeting = std::make_shared<Meeting>(ranks);
  std::vector<std::jthread> threads;
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&work, &meeting, rank] {
      try {
        work(std::make_shared<ThreadCollectives>(meeting, rank));
        meeting->leave(nullptr);
      } catch (...) {
        meeting->leave(std::current_exception());
      }
    });
  }
  threads.clear();
  if (meeting->first_error()) {
    std::rethrow_exception(meeting->first_error());
  }
}

}  // namespace narrowgauge::test
