#include "layers/projection_stage.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/linear_impl.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

bool is_for(const Adapter& adapter, const Linear& linear) {
  return &adapter.impl().layer.impl() == &linear.impl();
}

std::vector<AdapterRun> runs_of(const Linear& linear, std::span<const AdaptedRows> adapted) {
  std::vector<AdapterRun> runs;
  for (const AdaptedRows& rows : adapted) {
    AdapterRun& run = runs.emplace_back(AdapterRun{.rows = rows.rows});
    for (const Adapter& adapter : rows.adapters) {
      if (is_for(adapter, linear)) {
        require(!run.adapter, "attention: run ", runs.size() - 1,
                " has two adapters for one projection");
        run.adapter = adapter;
      }
    }
  }
  return runs;
}

void write_side_by_side(Context& context, std::span<const Linear> linears,
                        const ProjectionStage::Call& call) {
  const int last_axis = static_cast<int>(call.y.shape().size()) - 1;
  std::int64_t column = 0;
  for (const Linear& linear : linears) {
    const Tensor part = call.y.slice(last_axis, column, column + linear.out_features());
    const std::vector<AdapterRun> runs = runs_of(linear, call.adapters);
    std::visit([&](const auto& x) { linear.forward(context, x, part, runs); }, call.x);
    column += linear.out_features();
  }
}

/// The same runs, of only the rows of vision or only the others.
std::vector<AdaptedRows> share_of(std::span<const AdaptedRows> adapted, const VisionRows& vision,
                                  bool of_vision) {
  std::vector<AdaptedRows> share(adapted.begin(), adapted.end());
  std::int64_t begin = 0;
  for (AdaptedRows& run : share) {
    const std::int64_t seen = vision.count(begin, begin + run.rows);
    begin += run.rows;
    run.rows = of_vision ? seen : run.rows - seen;
  }
  return share;
}

/// The sorted copies of a stage's input and output.
struct SortedRows {
  SortedRows(const RowCopy& x, const RowCopy& y)
      : input(plan.add(x.rows, bytes_of(x.dtype, x.columns))),
        output(plan.add(y.rows, bytes_of(y.dtype, y.columns))) {}

  ScratchPlan plan;
  ScratchPlan::Part input;
  ScratchPlan::Part output;
};

}  // namespace

std::int64_t out_features_of(std::span<const Linear> linears) {
  std::int64_t features = 0;
  for (const Linear& linear : linears) {
    features += linear.out_features();
  }
  return features;
}

ProjectionStage::ProjectionStage(std::vector<Linear> language, std::vector<Linear> vision,
                                 Device device)
    : language_(std::move(language)), vision_(std::move(vision)) {
  for (const std::vector<Linear>* linears : {&language_, &vision_}) {
    for (const Linear& linear : *linears) {
      require(linear.device() == device, "attention: the projections must be on one device, got ",
              device, " and ", linear.device());
      require(linear.in_features() == in_features(),
              "attention: projections of one input must agree in its width, got ", in_features(),
              " and ", linear.in_features());
    }
  }
  require(vision_.empty() || out_features_of(vision_) == out_features(),
          "attention: the projections of vision must give ", out_features(),
          " features like the others, got ", out_features_of(vision_));
}

std::int64_t ProjectionStage::out_features() const {
  return out_features_of(language_);
}

bool ProjectionStage::owns(const Adapter& adapter) const {
  const auto matches = [&adapter](const Linear& linear) { return is_for(adapter, linear); };
  return std::ranges::any_of(language_, matches) || std::ranges::any_of(vision_, matches);
}

void ProjectionStage::forward(Context& context, const Call& call) const {
  if (call.vision && !vision_.empty()) {
    forward_sorted(context, call, *call.vision);
  } else {
    write_side_by_side(context, language_, call);
  }
}

void ProjectionStage::forward_sorted(Context& context, const Call& call,
                                     const VisionRows& vision) const {
  const Tensor* x = std::get_if<Tensor>(&call.x);
  require(x != nullptr, "attention: with vision tokens x must be floats, but it is quantized");
  check_float(x->dtype(), "attention: x");
  const Device device = context.device();
  const std::int64_t rows = vision.rows();
  const RowCopy sort = {.rows = rows, .columns = in_features(), .dtype = x->dtype()};
  const RowCopy restore = {.rows = rows, .columns = out_features(), .dtype = call.y.dtype()};
  const SortedRows sorted(sort, restore);
  std::byte* scratch = context.impl().scratch(Scratch::parts, sorted.plan.bytes());
  const Matrix input = sorted.input.in(scratch);
  const Matrix output = sorted.output.in(scratch);

  sort.run(context, CheckedRows::input(*x, "attention: x", device).matrix, vision.sorted_rows(),
           input);
  const std::int64_t language_rows = rows - vision.count(0, rows);
  for (const bool of_vision : {false, true}) {
    const auto rows_in = [&](const Matrix& all, const RowCopy& copy) {
      return Tensor::view(all.data, copy.dtype, {rows, copy.columns}, {.device = device})
          .slice(0, of_vision ? language_rows : 0, of_vision ? rows : language_rows);
    };
    write_side_by_side(context, of_vision ? vision_ : language_,
                       {.x = rows_in(input, sort),
                        .y = rows_in(output, restore),
                        .adapters = share_of(call.adapters, vision, of_vision),
                        .vision = call.vision});
  }
  restore.run(context, output, vision.places(), as_matrix(call.y, "attention: y"));
}

void ProjectionStage::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  for (const std::vector<Linear>* linears : {&language_, &vision_}) {
    for (const Linear& linear : *linears) {
      linear.impl().projection.prepare(preparation, dense_call(rows, dtype));
    }
  }
  if (vision_.empty()) {
    return;
  }
  for (std::int64_t count = 1; count <= rows; ++count) {
    const RowCopy sort = {.rows = count, .columns = in_features(), .dtype = dtype};
    const RowCopy restore = {.rows = count, .columns = out_features(), .dtype = dtype};
    preparation.reserve(Scratch::parts, SortedRows(sort, restore).plan.bytes());
    preparation.add<Prologue>(sort.problem(/*gathered=*/true));
    preparation.add<Prologue>(restore.problem(/*gathered=*/true));
  }
}

}  // namespace narrowgauge
