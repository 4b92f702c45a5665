#include <nanobind/stl/optional.h>

#include "addresses.h"
#include "bindings.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "layers/dispatch.h"
#include "layers/flag_bits.h"

namespace narrowgauge::python {
namespace {

/// One `Attend` over a framework's memory, for sequences that all have the same lengths. Unless it
/// is made causal, each query sees every key.
class AttendCall {
 public:
  AttendCall(DType dtype, std::int64_t sequences, std::int64_t queries, std::int64_t keys)
      : keys_(keys) {
    constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
    require(sequences * (queries + keys) <= kMaxTokens, "attention: takes up to 2^30 tokens, got ",
            sequences, " sequences of ", queries, " queries and ", keys, " keys");
    problem_.dtype = dtype;
    problem_.batch = {
        .sequences = sequences, .tokens = sequences * queries, .max_new_tokens = queries};
    problem_.mask.extent = MaskExtent::cross;
  }

  void set_heads(std::int64_t query, std::int64_t key_value, std::int64_t size,
                 std::int64_t value_size) {
    problem_.heads = {.query = query, .key_value = key_value, .size = size};
    if (value_size != size) {
      problem_.heads.narrow_values = value_size;
    }
  }

  /// Strides are in elements.
  void set_rows(Address queries, Address output, std::int64_t query_stride,
                std::int64_t output_stride) {
    operands_.queries = {pointer_at<std::byte>(queries), bytes_of(problem_.dtype, query_stride)};
    operands_.output = {pointer_at<std::byte>(output), bytes_of(problem_.dtype, output_stride)};
  }

  void set_pages(Address keys, Address values, std::int64_t page_tokens) {
    problem_.cache.page_tokens = page_tokens;
    operands_.cache = {.keys = pointer_at<std::byte>(keys),
                       .values = pointer_at<std::byte>(values)};
  }

  /// The sinks may be null.
  void set_score(float scale, std::optional<float> softcap, Address sinks) {
    problem_.score.scale = scale;
    problem_.score.softcap = softcap;
    problem_.score.learned_sinks = sinks != 0;
    operands_.score.sinks = pointer_at<float>(sinks);
  }

  void set_causal(std::optional<std::int64_t> window) {
    problem_.mask.extent = MaskExtent::causal;
    problem_.mask.window = window;
  }

  /// For sequences of one query and one key head, whose keys lie end to end whatever the pages.
  /// Each counts those of the earlier ones among its own, and a window hides them.
  void share_pages() {
    set_causal(keys_);
    cached_step_ = keys_;
  }

  /// The table reaches as far as there are keys.
  void set_bias(Score::Bias kind, Address table) {
    problem_.mask.extent = MaskExtent::all;
    problem_.score.bias = kind;
    operands_.score.bias = pointer_at<float>(table);
    operands_.score.reach = keys_;
  }

  /// A dense row of whole words for each query, or else for each sequence.
  void set_bits(Address bits, bool for_each_query) {
    const BitRows rows = {.data = pointer_at<std::uint32_t>(bits),
                          .row_words = ceil_div(keys_, kWordBits)};
    if (for_each_query) {
      problem_.mask.custom = Mask::Custom::all_keys;
      operands_.mask.custom = rows;
    } else {
      problem_.mask.padded = true;
      operands_.mask.padding = rows;
    }
  }

  /// Of the first sequence. Under a causal mask or a bias, the queries are the last tokens among
  /// the keys.
  [[nodiscard]] std::int64_t cached_keys() const {
    const bool is_cross = problem_.mask.extent == MaskExtent::cross;
    return is_cross ? keys_ : keys_ - problem_.batch.max_new_tokens;
  }

  /// How many more each later sequence has.
  [[nodiscard]] std::int64_t cached_step() const { return cached_step_; }

  /// Of all sequences.
  [[nodiscard]] std::int64_t pages() const {
    return table_stride() * earlier_sequences() + ceil_div(most_keys(), problem_.cache.page_tokens);
  }

  /// After all else.
  void set_tables(Address first_token, Address cached, Address sequence_of, Address page_table) {
    operands_.batch = {.first_token = pointer_at<std::int32_t>(first_token),
                       .cached = pointer_at<std::int32_t>(cached),
                       .sequence_of = pointer_at<std::int32_t>(sequence_of),
                       .page_table = pointer_at<std::int32_t>(page_table),
                       .table_stride = table_stride()};
  }

  void run(Context& context) {
    problem_.batch.max_keys =
        cached_keys() + cached_step_ * earlier_sequences() + problem_.batch.max_new_tokens;
    narrowgauge::run<Attend>(context, problem_, operands_);
  }

 private:
  /// Than the last.
  [[nodiscard]] std::int64_t earlier_sequences() const { return problem_.batch.sequences - 1; }

  [[nodiscard]] std::int64_t most_keys() const {
    return keys_ + cached_step_ * earlier_sequences();
  }

  [[nodiscard]] std::int64_t table_stride() const {
    return cached_step_ == 0 ? ceil_div(keys_, problem_.cache.page_tokens) : 0;
  }

  std::int64_t keys_;
  std::int64_t cached_step_ = 0;
  Attend::Problem problem_;
  Attend::Operands operands_ = {};
};

}  // namespace

void bind_hosted_attention(nb::module_& module) {
  nb::enum_<Score::Bias>(module, "BiasKind")
      .value("by_distance", Score::Bias::by_distance)
      .value("by_pair", Score::Bias::by_pair);

  nb::class_<AttendCall>(module, "AttendCall")
      .def(nb::init<DType, std::int64_t, std::int64_t, std::int64_t>())
      .def("set_heads", &AttendCall::set_heads)
      .def("set_rows", &AttendCall::set_rows)
      .def("set_pages", &AttendCall::set_pages)
      .def("set_score", &AttendCall::set_score, nb::arg(), nb::arg().none(), nb::arg())
      .def("set_causal", &AttendCall::set_causal, nb::arg().none())
      .def("share_pages", &AttendCall::share_pages)
      .def("set_bias", &AttendCall::set_bias)
      .def("set_bits", &AttendCall::set_bits)
      .def_prop_ro("cached_keys", &AttendCall::cached_keys)
      .def_prop_ro("cached_step", &AttendCall::cached_step)
      .def_prop_ro("pages", &AttendCall::pages)
      .def("set_tables", &AttendCall::set_tables)
      .def("run", &AttendCall::run, WithoutGil());
}

}  // namespace narrowgauge::python
