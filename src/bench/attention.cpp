#include "bench/attention.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "bench/timing.h"
#include "core/check.h"
#include "formats/numbers.h"
#include "layers/dispatch.h"
#include "model/random_model.h"

namespace narrowgauge::bench {
namespace {

constexpr std::int64_t kPageTokens = 64;

void validate(const AttentionCase& entry) {
  const Heads& heads = entry.heads;
  require(
      heads.key_value > 0 && heads.query % heads.key_value == 0 && heads.size <= Heads::kMaxSize,
      "bench: the key/value heads must divide the query heads, and the head size be at most ",
      Heads::kMaxSize, ", but they are ", heads.key_value, ", ", heads.query, " and ", heads.size);
  require(entry.new_tokens <= entry.keys, "bench: the keys include the new tokens', but there are ",
          entry.keys, " and ", entry.new_tokens);
  check_size("the batch", entry.sequences, entry.keys);
  check_size("a token's queries", heads.query, heads.size);
  check_size("the queries", entry.sequences * entry.new_tokens, heads.query * heads.size);
  check_size("the keys", entry.sequences * round_up(entry.keys, kPageTokens),
             heads.key_value * heads.size);
}

/// The batch's tables on the device, with the pages in random order.
class Tables {
 public:
  Tables(const AttentionCase& entry, Device device)
      : stride_(ceil_div(entry.keys, kPageTokens)),
        first_token_(on(device, progression(entry.sequences + 1, 0, entry.new_tokens))),
        cached_(on(device, progression(entry.sequences, entry.keys - entry.new_tokens, 0))),
        sequence_of_(on(device, sequences_of_tokens(entry))),
        pages_(on(device, shuffled(progression(entry.sequences * stride_, 0, 1)))) {}

  [[nodiscard]] BatchTables view() const {
    return {.first_token = static_cast<const std::int32_t*>(first_token_.data()),
            .cached = static_cast<const std::int32_t*>(cached_.data()),
            .sequence_of = static_cast<const std::int32_t*>(sequence_of_.data()),
            .page_table = static_cast<const std::int32_t*>(pages_.data()),
            .table_stride = stride_};
  }

 private:
  using Numbers = std::vector<std::int32_t>;

  static Numbers progression(std::int64_t count, std::int64_t first, std::int64_t step) {
    Numbers numbers(count);
    for (std::int64_t index = 0; index < count; ++index) {
      numbers[index] = static_cast<std::int32_t>(first + index * step);
    }
    return numbers;
  }

  static Numbers sequences_of_tokens(const AttentionCase& entry) {
    Numbers sequences;
    for (std::int32_t sequence = 0; sequence < entry.sequences; ++sequence) {
      sequences.insert(sequences.end(), entry.new_tokens, sequence);
    }
    return sequences;
  }

  static Numbers shuffled(Numbers numbers) {
    std::ranges::shuffle(numbers, std::minstd_rand());
    return numbers;
  }

  static Tensor on(Device device, const Numbers& numbers) {
    return upload(Tensor::view(numbers.data(), DType::i32, {std::ssize(numbers)}), device);
  }

  std::int64_t stride_;
  Tensor first_token_;
  Tensor cached_;
  Tensor sequence_of_;
  Tensor pages_;
};

struct Activations {
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor output;
};

}  // namespace

double time_attention(Context& context, const AttentionCase& entry) {
  validate(entry);
  const Heads& heads = entry.heads;
  const std::int64_t tokens = entry.sequences * entry.new_tokens;
  const std::int64_t slots = entry.sequences * round_up(entry.keys, kPageTokens);
  const Tensor queries = convert(random_matrix(tokens, heads.query * heads.size, 1), entry.dtype);
  const Tensor cache = convert(random_matrix(slots, heads.key_value * heads.size, 2), entry.dtype);
  const auto make = [&] {
    return Activations{.queries = upload(queries, context.device()),
                       .keys = upload(cache, context.device()),
                       .values = upload(cache, context.device()),
                       .output = context.allocate(entry.dtype, queries.shape())};
  };
  Ring<Activations> copies(make(), entry.operand_bytes(),
                           [&](const Activations& /*first*/) { return make(); });

  const Tables tables(entry, context.device());
  // The random matrices' rows have length 1. This gives the scores a variance of 1.
  const auto scale = static_cast<float>(std::sqrt(heads.query * heads.key_value * heads.size));
  const Attend::Problem problem = {
      .batch = {.sequences = entry.sequences,
                .tokens = tokens,
                .max_new_tokens = entry.new_tokens,
                .max_keys = entry.keys},
      .heads = heads,
      .dtype = entry.dtype,
      .cache = {.page_tokens = kPageTokens},
      .score = {.scale = scale},
  };
  return seconds_per_call(context, copies.size(), [&] {
    const Activations& next = copies.next();
    const Attend::Operands operands = {
        .queries = as_matrix(next.queries, "queries"),
        .batch = tables.view(),
        .cache = {.keys = static_cast<std::byte*>(next.keys.data()),
                  .values = static_cast<std::byte*>(next.values.data())},
        .output = as_matrix(next.output, "output"),
    };
    run<Attend>(context, problem, operands, entry.kernel);
  });
}

}  // namespace narrowgauge::bench
