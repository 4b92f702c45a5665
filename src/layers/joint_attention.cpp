#include "narrowgauge/joint_attention.h"

#include <vector>

#include "layers/attention_batch_impl.h"
#include "layers/attention_limits.h"
#include "layers/joint_side.h"

// The streams are never put together. Each one's queries attend to one stream's keys at a time, and
// the second result is merged into the first.
namespace narrowgauge {
namespace {

using LogSums = Attend::LogSums;

/// A stream in a call.
struct Participant {
  const JointSide& side;
  JointSide::Call call;
  JointSide::Begun begun = {};
};

/// The queries of one batch, with the keys of another as their cache.
LayerBatch crossing(LayerBatch queries, const Participant& keys) {
  queries.traits.shape.max_keys += keys.begun.batch.traits.shape.max_keys;
  queries.traits.padded = keys.begun.batch.traits.padded;
  queries.tables.cached = keys.call.batch.impl().extras().token_counts();
  queries.tables.page_table = keys.begun.batch.tables.page_table;
  queries.tables.table_stride = keys.begun.batch.tables.table_stride;
  queries.mask.padding = keys.begun.batch.mask.padding;
  queries.format = keys.begun.batch.format;
  queries.cache = keys.begun.batch.cache;
  return queries;
}

Attend::Problem crossed(Attend::Problem problem) {
  problem.mask.extent = MaskExtent::cross;
  return problem;
}

void attend(Context& context, const Participant& queries,
            const std::vector<const Participant*>& seen) {
  const AttentionCore& core = queries.side.core();
  LogSums log_sums = seen.size() > 1 ? LogSums::written : LogSums::unused;
  for (const Participant* keys : seen) {
    const bool is_own = keys == &queries;
    const LayerBatch batch = is_own ? queries.begun.batch : crossing(queries.begun.batch, *keys);
    const Attend::Problem problem = core.attend_problem(batch, queries.call.dtype(), log_sums);
    core.attend(context, is_own ? problem : crossed(problem), batch, queries.begun.rows);
    log_sums = LogSums::merged;
  }
}

void check_apart(const std::vector<Participant>& streams) {
  for (const Participant& writer : streams) {
    const std::optional<CheckedRows>& y = writer.call.y;
    for (const Participant& other : streams) {
      const bool meets_y = &other != &writer && y && other.call.y && other.call.y->may_overlap(*y);
      require(!y || !(other.call.x.may_overlap(*y) || meets_y),
              "joint attention: each y must be apart from the other tensors");
    }
  }
}

JointOptions without_residual(JointOptions options) {
  options.residual = false;
  options.divisor = 1;
  return options;
}

}  // namespace

class JointAttention::Impl {
 public:
  Impl(const JointOptions& options, const JointStream& sample,
       const std::optional<JointStream>& condition)
      : causal_(options.causal) {
    sides_.emplace_back("the sample", sample, options);
    if (condition) {
      sides_.emplace_back("the condition", *condition, without_residual(options));
    }
    require(sides_.back().device() == device(),
            "joint attention: the projections must be on one device, got ", device(), " and ",
            sides_.back().device());
    require(sides_.front().has_queries(), "joint attention: the sample must have queries");
    require(sides_.front().has_keys() || (sides_.back().has_keys() && !causal_),
            "joint attention: the sample must have keys, unless the condition has them and the "
            "layer is not causal");
  }

  [[nodiscard]] Device device() const { return sides_.front().device(); }

  void forward(Context& context, const JointRows& sample,
               const std::optional<JointRows>& condition) const {
    check_context(context);
    ScratchPlan plan;
    std::vector<Participant> streams = checked_streams(sample, condition, plan);
    std::byte* scratch = context.impl().scratch(Scratch::model, plan.bytes());

    for (Participant& stream : streams) {
      stream.begun = stream.side.begin(context, stream.call, scratch);
    }
    for (const Participant& stream : streams) {
      if (stream.side.has_queries()) {
        attend(context, stream, seen_by(stream, streams));
        stream.side.finish(context, stream.call, scratch);
      }
    }
  }

  void prepare(Context& context, const AttentionLimits& limits) const {
    check_context(context);
    require(limits.cache == nullptr && !limits.padded_rows && !limits.masks && !limits.trees,
            "prepare: joint attention takes no cache, padded rows, masks or trees");
    check_limits(limits, {}, context);
    Preparation preparation(context.impl().hardware());
    ScratchPlan plan;
    for (const JointSide& side : sides_) {
      side.prepare(preparation, limits, plan);
    }
    preparation.reserve(Scratch::model, plan.bytes());
    for (const CacheFormat& format : sides_.front().formats(limits)) {
      prepare_attending(preparation, limits, format);
    }
    preparation.finish(context);
  }

 private:
  void check_context(const Context& context) const {
    require(context.device() == device(), "joint attention: the layer was built for ", device(),
            ", but the context is on ", context.device());
  }

  [[nodiscard]] std::vector<Participant> checked_streams(const JointRows& sample,
                                                         const std::optional<JointRows>& condition,
                                                         ScratchPlan& plan) const {
    const DType dtype = sample.x.dtype();
    std::vector<Participant> streams = {{sides_[0], sides_[0].checked(sample, dtype, plan)}};
    if (condition) {
      require(sides_.size() == 2, "joint attention: the layer has no weights for a condition");
      require(condition->batch.sequences() == sample.batch.sequences(),
              "joint attention: each of the sample's ", sample.batch.sequences(),
              " sequences needs one of the condition, got ", condition->batch.sequences());
      streams.push_back({sides_[1], sides_[1].checked(*condition, dtype, plan)});
    }
    require(condition || sides_[0].has_keys(),
            "joint attention: the sample has no keys of its own, and so needs a condition");
    check_apart(streams);
    return streams;
  }

  [[nodiscard]] std::vector<const Participant*> seen_by(
      const Participant& queries, const std::vector<Participant>& streams) const {
    std::vector<const Participant*> seen;
    for (const Participant& keys : streams) {
      if (keys.side.has_keys() && !(causal_ && &keys > &queries)) {
        seen.push_back(&keys);
      }
    }
    return seen;
  }

  /// Both streams have the same heads, and so the same kernels.
  void prepare_attending(Preparation& preparation, AttentionLimits limits,
                         const CacheFormat& format) const {
    const JointSide& side = sides_.front();
    const bool joint = sides_.size() == 2;
    limits.keys = joint ? limits.rows : 0;
    for (const BatchTraits& traits : mask_traits(limits)) {
      LayerBatch batch = {.traits = traits, .format = format};
      for_each_shape(limits, [&](const BatchShape& shape) {
        batch.traits.shape = shape;
        side.core().prepare_attend(preparation, side.core().attend_problem(batch, limits.dtype));
        if (!joint) {
          return;
        }
        for (const LogSums sums : {LogSums::unused, LogSums::written, LogSums::merged}) {
          const Attend::Problem problem = side.core().attend_problem(batch, limits.dtype, sums);
          side.core().prepare_attend(preparation, problem);
          side.core().prepare_attend(preparation, crossed(problem));
        }
      });
    }
  }

  /// The sample, and perhaps the condition.
  std::vector<JointSide> sides_;
  bool causal_;
};

JointAttention::JointAttention(const JointOptions& options, const JointStream& sample,
                               const std::optional<JointStream>& condition)
    : impl_(std::make_shared<const Impl>(options, sample, condition)) {}

Device JointAttention::device() const {
  return impl_->device();
}

void JointAttention::forward(Context& context, const JointRows& sample,
                             const std::optional<JointRows>& condition) const {
  impl_->forward(context, sample, condition);
}

void JointAttention::prepare(Context& context, const AttentionLimits& limits) const {
  impl_->prepare(context, limits);
}

}  // namespace narrowgauge
