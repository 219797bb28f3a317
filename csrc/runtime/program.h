// A model's forward pass, recorded once as a list of operations and replayed for every step.
#pragma once

#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "runtime/attention.h"
#include "runtime/experts.h"
#include "runtime/matrix.h"
#include "runtime/sampler.h"

namespace tokenmill {

// Names the result of a recorded operation.
struct Value {
  size_t id;
};

// Not thread-safe: one thread records, and then one thread at a time runs steps.
class Program {
 public:
  Program(const std::string& kernel_set, int num_threads, Format cache_format);

  const Matrix& pack(const MatrixSource& source, Format format);

  // The operations. tokenmill/models/ops.py says what each computes.
  Value embed_tokens(const Matrix& table);
  Value add_positions(Value input, const Matrix& table, Index offset);
  Value rope_angles(std::vector<float> frequencies, float magnitude);
  Value scale(Value input, float factor, std::optional<Value> residual);
  Value norm(Value input, std::vector<float> weight, std::vector<float> bias, float epsilon,
             bool subtracts_mean);
  Value matmul(Value input, const Matrix& matrix, Activation activation,
               std::optional<Value> residual);
  Value attention(Value qkv, std::optional<Value> angles, AttentionLayer layer);
  Value mix_experts(Value input, Value logits, ExpertsLayer layer, Value residual);
  Value picked_rows(Value input);
  // Ends the recording. A soft cap of 0 is none.
  void sample(Value input, const Matrix& head, float soft_cap);

  Index page_bytes() const { return cache_.page_bytes(); }
  void allocate_cache(Index num_pages);

  void run(const Step& step, const StepOutput& output);

 private:
  struct ValueInfo {
    Index width;
    bool is_per_pick;  // or else per token
    size_t last_reader;
    size_t buffer = 0;
  };
  using Operation = std::function<void(Rows output)>;

  // Operation i computes value i.
  Value record(Index width, bool is_per_pick, std::initializer_list<std::optional<Value>> inputs,
               Operation operation);
  const ValueInfo& info(Value value) const { return values_.at(value.id); }
  bool has_shape(Value value, Index width, bool is_per_pick) const;
  Rows rows(Value value) const;
  void assign_buffers();
  void place_rows();
  void sample_picks(const StepOutput& output);

  Machine machine_;
  Arena arena_;
  std::deque<Matrix> matrices_;
  KvCache cache_;
  AttentionRunner attention_;
  ExpertsRunner experts_;
  std::vector<ValueInfo> values_;
  std::vector<Operation> operations_;
  Value head_input_{};
  const Matrix* head_ = nullptr;
  float logit_soft_cap_ = 0;
  Index num_embedded_ids_ = 0;
  Index max_positions_ = std::numeric_limits<int32_t>::max();

  std::vector<Scratch<float>> buffers_;
  MatmulScratch matmul_scratch_;
  Scratch<float> logits_;
  std::vector<Sampler> samplers_;  // one per thread
  Step step_;
  std::vector<RowPlace> places_;
};

}  // namespace tokenmill
