// A mixture of experts over a step: routing, grouping rows by expert, and summing their results.
#pragma once

#include <vector>

#include "runtime/adapters.h"
#include "runtime/matrix.h"

namespace tokenmill {

// tokenmill/models/ops.py documents the fields.
struct RouterConfig {
  Index num_chosen = 1;
  bool is_sigmoid = false;  // or else a softmax
  bool is_normalized = false;
  float scale = 1;
  Index num_groups = 1;
  Index num_chosen_groups = 1;
  std::vector<float> selection_bias{};  // empty, or one per expert
  std::vector<float> expert_scales{};   // the same
};

struct ExpertsLayer {
  RouterConfig routing;
  std::vector<const Matrix*> inputs, outputs;  // one of each per expert
  Activation activation;
};

// A row's result never depends on the other rows: a product does not, and a row sums its experts
// in the order in which it chose them.
class ExpertsRunner {
 public:
  explicit ExpertsRunner(Machine& machine) : machine_(machine), adapter_runner_(machine) {}

  // `logits` are the router's. `residual` is shaped as the output, or has no data.
  void run(const ExpertsLayer& layer, Rows input, Rows logits, Rows residual, Rows output,
           RowAdapters adapters);

 private:
  struct Choice {
    Index expert;
    float weight;
    Index slot;  // its row once the choices are grouped by expert
  };

  void route(const RouterConfig& routing, Index num_experts, Rows logits);
  void group_by_expert(Index num_experts);
  void multiply(const std::vector<const Matrix*>& matrices, Rows input, Activation activation,
                Rows output);

  Machine& machine_;
  std::vector<Choice> choices_;     // [row][num_chosen]
  std::vector<Index> first_slots_;  // [expert + 1]
  Scratch<float> routing_, grouped_, expanded_;
  std::vector<Product> products_;
  MatmulScratch matmul_scratch_;
  AdapterRunner adapter_runner_;
  std::vector<const Adapter*> grouped_adapters_;
};

}  // namespace tokenmill
