#include "layers/head_trade.h"

#include <algorithm>
#include <utility>

#include "layers/exchanges.h"
#include "layers/head_widths.h"
#include "layers/row_copy.h"
#include "layers/row_share.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

/// One kind of a token's features, in the rows that travel.
struct Field {
  Matrix AttentionRows::*matrix;
  Interval HeadShare::*heads;
  std::int64_t head_size = 0;
  DType dtype = DType::f32;
  /// Where it begins, in bytes.
  std::int64_t offset = 0;

  [[nodiscard]] Matrix in(const Matrix& travelling) const {
    return {travelling.data + offset, travelling.row_bytes};
  }

  /// A share's columns among all heads.
  [[nodiscard]] Matrix of(const AttentionRows& own, const HeadShare& share) const {
    return from_column(own.*matrix, (share.*heads).first * head_size, dtype);
  }

  [[nodiscard]] RowCopy copy(std::int64_t rows, const HeadShare& share) const {
    return {.rows = rows, .columns = (share.*heads).count * head_size, .dtype = dtype};
  }
};

/// The rows of one all-to-all. Each field has room for the largest share.
struct Parcel {
  std::vector<Field> fields;
  std::int64_t row_bytes = 0;
};

class HeadTrade final : public TokenExchange {
 public:
  HeadTrade(std::shared_ptr<Collectives> group, const Heads& heads, bool latent,
            std::vector<HeadShare> shares)
      : group_(std::move(group)), heads_(heads), latent_(latent), shares_(std::move(shares)) {}

  [[nodiscard]] std::int64_t bytes(const ExchangeCall& call) const override {
    return layout(call).bytes;
  }

  [[nodiscard]] AttentionRows begin(Context& context, const ExchangeCall& call,
                                    const AttentionRows& own, std::byte* memory) const override {
    const RowShare run(call.rows, group_.get());
    const Parcel parcel = inputs(call);
    const Layout parts = layout(call);
    const Matrix sent = transient(context, call, parcel);
    for (std::int64_t rank = 0; rank < group_->ranks(); ++rank) {
      for (const Field& field : parcel.fields) {
        field.copy(run.count, shares_[rank])
            .run(context, field.of(own, shares_[rank]), nullptr,
                 field.in(from_row(sent, rank * run.most)));
      }
    }
    // Only the last runs are short, so what arrives is the batch's rows in order.
    const Matrix received = parts.inputs.in(memory);
    all_to_all_rows(context, *group_, {sent, received, run.most});

    AttentionRows all = {.output = parts.results.in(memory), .log_sums = parts.log_sums.in(memory)};
    for (const Field& field : parcel.fields) {
      all.*field.matrix = field.in(received);
    }
    all.prepared_queries = all.queries;
    return all;
  }

  void finish(Context& context, const ExchangeCall& call, const AttentionRows& own,
              std::byte* memory) const override {
    const RowShare run(call.rows, group_.get());
    const Parcel parcel = results(call);
    const Layout parts = layout(call);
    const Matrix sent = parts.results.in(memory);
    if (call.log_sums) {
      const Field& sums = parcel.fields.back();
      sums.copy(call.rows, share()).run(context, parts.log_sums.in(memory), nullptr, sums.in(sent));
    }
    const Matrix received = transient(context, call, parcel);
    all_to_all_rows(context, *group_, {sent, received, run.most});
    for (std::int64_t rank = 0; rank < group_->ranks(); ++rank) {
      for (const Field& field : parcel.fields) {
        field.copy(run.count, shares_[rank])
            .run(context, field.in(from_row(received, rank * run.most)), nullptr,
                 field.of(own, shares_[rank]));
      }
    }
  }

  void prepare(Preparation& preparation, const ExchangeCall& call) const override {
    const RowShare run(call.rows, group_.get());
    for (const Parcel& parcel : {inputs(call), results(call)}) {
      preparation.reserve(Scratch::prologue, travelling_rows(call) * parcel.row_bytes);
      for (const Field& field : parcel.fields) {
        for (const HeadShare& share : shares_) {
          preparation.add<Prologue>(field.copy(run.count, share).problem(/*gathered=*/false));
        }
      }
    }
    if (call.log_sums) {
      const RowCopy sums = results(call).fields.back().copy(call.rows, share());
      preparation.add<Prologue>(sums.problem(/*gathered=*/false));
    }
  }

 private:
  struct Layout {
    ScratchPlan::Part inputs;
    ScratchPlan::Part results;
    ScratchPlan::Part log_sums;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] const HeadShare& share() const { return shares_[group_->rank()]; }

  [[nodiscard]] std::int64_t travelling_rows(const ExchangeCall& call) const {
    return group_->ranks() * RowShare(call.rows, group_.get()).most;
  }

  [[nodiscard]] Layout layout(const ExchangeCall& call) const {
    const std::int64_t rows = travelling_rows(call);
    ScratchPlan plan;
    return {
        .inputs = plan.add(rows, inputs(call).row_bytes),
        .results = plan.add(rows, results(call).row_bytes),
        .log_sums = plan.add(call.log_sums ? rows : 0, bytes_of(DType::f32, share().query.count)),
        .bytes = plan.bytes()};
  }

  [[nodiscard]] Matrix transient(Context& context, const ExchangeCall& call,
                                 const Parcel& parcel) const {
    return {context.impl().scratch(Scratch::prologue, travelling_rows(call) * parcel.row_bytes),
            parcel.row_bytes};
  }

  void add(Parcel& parcel, Field field) const {
    const auto count = [&field](const HeadShare& share) { return (share.*field.heads).count; };
    const std::int64_t most_heads = count(std::ranges::max(shares_, {}, count));
    field.offset = parcel.row_bytes;
    parcel.row_bytes += aligned_row_bytes(field.dtype, most_heads * field.head_size);
    parcel.fields.push_back(field);
  }

  [[nodiscard]] Parcel inputs(const ExchangeCall& call) const {
    const HeadWidths widths(heads_, call.parts, latent_);
    Parcel parcel;
    if (widths.queries > 0) {
      add(parcel, {&AttentionRows::queries, &HeadShare::query, heads_.size, call.dtype});
    }
    if (widths.keys > 0) {
      add(parcel, {&AttentionRows::keys, &HeadShare::key_value, heads_.size, call.dtype});
    }
    if (widths.values > 0) {
      add(parcel, {&AttentionRows::values, &HeadShare::key_value, heads_.value_size(), call.dtype});
    }
    return parcel;
  }

  [[nodiscard]] Parcel results(const ExchangeCall& call) const {
    Parcel parcel;
    if (call.parts != CacheAppend::Parts::keys_and_values) {
      add(parcel, {&AttentionRows::output, &HeadShare::query, heads_.value_size(), call.dtype});
    }
    if (call.log_sums) {
      add(parcel, {&AttentionRows::log_sums, &HeadShare::query, 1, DType::f32});
    }
    return parcel;
  }

  std::shared_ptr<Collectives> group_;
  Heads heads_;
  bool latent_;
  std::vector<HeadShare> shares_;
};

}  // namespace

std::shared_ptr<const TokenExchange> head_trade(std::shared_ptr<Collectives> group,
                                                const Heads& heads, bool latent,
                                                std::vector<HeadShare> shares) {
  return std::make_shared<const HeadTrade>(std::move(group), heads, latent, std::move(shares));
}

}  // namespace narrowgauge
