#include "model/product_census.h"

#include <cmath>
#include <utility>

namespace narrowgauge {
namespace {

/// How a projection is called, where that is not once on each token, in the model's type.
struct Use {
  /// Precedes its name.
  std::string_view prefix = {};
  /// Of each product, in one block.
  std::int64_t copies = 1;
  std::optional<DType> output = {};
  /// Both 0, unless it is a routed expert's.
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  bool gathers = false;
  bool prologue_by_expert = false;

  [[nodiscard]] Rows rows(std::int64_t tokens) const {
    if (experts == 0) {
      return {.count = tokens};
    }
    return {.count = tokens * top_k,
            .gathered = gathers,
            .experts = experts,
            .sources = gathers ? tokens : 0};
  }
};

Matmul::Problem problem_of(const ProductPlan& product, const ProjectionPlan& projection,
                           const Use& use, DType dtype) {
  const InputSide& input = product.input();
  return {
      .rows = {},
      .weight = packed_spec(product.spec, projection.math),
      .input = dtype,
      .norm = projection.norm ? std::optional(projection.norm->norm) : std::nullopt,
      .epilogue = projection.product_epilogue(),
      .output = use.output.value_or(dtype),
      .math = projection.math,
      .column_map = {.reordered_from =
                         input.groups.empty() ? std::nullopt : std::optional(product.spec.k),
                     .multiplied = !input.multipliers.empty()},
      .static_scale = input.scale.has_value(),
      .prologue_by_expert = use.prologue_by_expert,
  };
}

class Counter {
 public:
  explicit Counter(const DecoderPlan& plan) : device_(plan.device), dtype_(plan.dtype) {
    for (const BlockPlan& block : plan.blocks) {
      add(block.attention);
      std::visit([this](const auto& mlp) { this->add(mlp); }, block.mlp);
    }
    add(plan.head, {.output = DType::f32});
  }

  [[nodiscard]] ProductCensus result() const {
    return {.projections = descriptions_, .idle_bytes = std::llround(idle_bytes_)};
  }

 private:
  void add(const AttentionPlan& attention) {
    add(attention.input);
    if (const std::optional<LatentPlan>& latent = attention.latent) {
      const Heads& heads = attention.spec.heads;
      const std::int64_t rank = latent->spec.rank;
      const auto add_to_each_head = [&](std::string_view name, std::int64_t n, std::int64_t k) {
        const DType element = latent->expansion.products.front().spec.element;
        const WeightSpec spec = {.scheme = {}, .element = element, .n = n, .k = k};
        add({.name = name, .products = {{.name = {}, .spec = spec, .parts = {}}}},
            {.copies = heads.query});
      };
      add(latent->query);
      add_to_each_head("into_latent", rank, heads.size - latent->spec.shared);
      add_to_each_head("out_of_latent", heads.value_size(), rank);
    }
    add(attention.output);
  }

  void add(const MlpPlan& mlp, const Use& use = {}) {
    add(mlp.up, use);
    add(mlp.down, use);
  }

  void add(const MixturePlan& mixture) {
    ProjectionPlan logits = mixture.router;
    logits.products.front().spec.n += mixture.shared_gate ? 1 : 0;
    add(logits, {.output = DType::f32});

    for (const auto product : {&MlpPlan::up, &MlpPlan::down}) {
      const Use use = {.prefix = "experts.",
                       .experts = mixture.all_experts(),
                       .top_k = mixture.routing.top_k,
                       .gathers = product == &MlpPlan::up,
                       .prologue_by_expert = mixture.has_prologue_by_expert(product)};
      for (const MlpPlan& expert : mixture.experts) {
        add(expert.*product, use);
      }
    }
    if (mixture.shared) {
      add(*mixture.shared, {.prefix = "shared."});
    }
  }

  void add(const ProjectionPlan& projection, const Use& use = {}) {
    for (const ProductPlan& product : projection.products) {
      ProjectionDescription& entry = entry_for(product, projection, use);
      entry.count += use.copies;
      if (use.experts != 0) {
        idle_bytes_ += static_cast<double>(entry.bytes * (use.experts - use.top_k)) /
                       static_cast<double>(use.experts);
      }
    }
  }

  ProjectionDescription& entry_for(const ProductPlan& product, const ProjectionPlan& projection,
                                   const Use& use) {
    std::string name(use.prefix);
    name += projection.products.size() == 1 ? projection.name : product.name;
    for (std::size_t index = 0; index < examples_.size(); ++index) {
      if (descriptions_[index].name == name && same_format(examples_[index], product)) {
        return descriptions_[index];
      }
    }
    examples_.push_back(product);
    return descriptions_.emplace_back(describe(std::move(name), product, projection, use));
  }

  [[nodiscard]] ProjectionDescription describe(std::string name, ProductPlan product,
                                               const ProjectionPlan& projection,
                                               const Use& use) const {
    if (use.experts != 0) {
      product.spec.scheme = expert_scheme(product.spec.scheme);
    }
    const Matmul::Problem problem = problem_of(product, projection, use, dtype_);
    return {
        .name = std::move(name),
        .count = 0,
        .out_features = product.spec.n,
        .in_features = product.spec.k,
        .scheme = product.spec.scheme,
        .element = product.spec.element,
        .bytes = backend_of(device_.kind).layout.packed_bytes(problem.weight),
        .explain =
            [problem, use](std::int64_t tokens, const Hardware& hardware) {
              Matmul::Problem call = problem;
              call.rows = use.rows(tokens);
              return choose<Matmul>(call, hardware);
            },
    };
  }

  Device device_;
  DType dtype_;
  std::vector<ProjectionDescription> descriptions_;
  /// One for each of those.
  std::vector<ProductPlan> examples_;
  double idle_bytes_ = 0;
};

}  // namespace

ProductCensus count_products(const DecoderPlan& plan) {
  return Counter(plan).result();
}

}  // namespace narrowgauge
