// A model's graphs, each recorded once as a list of operations and replayed for every step.
#pragma once

#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "runtime/adapters.h"
#include "runtime/attention.h"
#include "runtime/batch_sampler.h"
#include "runtime/experts.h"
#include "runtime/long_attention.h"
#include "runtime/matrix.h"
#include "runtime/packed_batch.h"
#include "runtime/recurrence.h"
#include "runtime/sampled_places.h"
#include "runtime/self_attention.h"

namespace tokenmill {

// Names the result of a recorded operation.
struct Value {
  size_t id;
};

// What a step supplies for each row.
enum class Input { token_ids, positions, token_types };

// The graphs share the matrices, the cache and the buffers. Not thread-safe: one thread records,
// and then one thread at a time runs steps.
class Program {
 public:
  Program(const std::string& kernel_set, int num_threads, CacheFormat cache_format);

  const Matrix& pack(const MatrixSource& source, Format format);

  // The operations. tokenmill/models/ops.py and backends/compiler.py say what each computes.
  Value embed(Input ids, const Matrix& table, Index offset, std::optional<Value> residual);
  // By token id. The table's data must outlive the program.
  Value embed_mapped(const SourceTensor& table);
  Value rope_angles(std::vector<float> frequencies, float magnitude, std::vector<int> axes = {});
  Value scale(Value input, float factor, std::optional<Value> residual);
  Value multiply(Value input, Value factors, Activation activation, std::optional<Value> residual);
  Value slice(Value input, Index start, Index stop);
  Value select(Value input, std::vector<Index> starts, std::vector<Index> stops);
  Value concat(Value left, Value right);
  Value normalize(Value input, std::vector<float> weight, std::vector<float> bias, float epsilon,
                  bool subtracts_mean);
  Value matmul(Value input, const Matrix& matrix, Activation activation,
               std::optional<Value> residual);
  Value matmul_heads(Value input, std::vector<const Matrix*> matrices, Index num_passed);
  Value paged_attention(Value qkv, std::optional<Value> angles, AttentionLayer layer);
  Value mix_experts(Value input, Value logits, ExpertsLayer layer, std::optional<Value> residual);
  Value scan(Value projected, Value steps, ScanLayer layer);
  Value gated_convolution(Value projected, ConvLayer layer);
  Value insert_features(Value input, Index start, bool is_added);
  Value clamp(Value input, float lowest, float highest);
  Value save_hidden(Value input, bool is_draft);
  Value load_hidden(Index width);
  Value sampled_rows(Value input);
  // Ends a graph, and returns its number. A soft cap of 0 is none.
  size_t logits(Value input, const Matrix& head, float soft_cap);

  // Graphs over whole sequences, which use no cache (program_packed.cpp).
  Value input_rows(size_t index, Index width);
  Value self_attend(Value qkv, std::optional<Value> angles, SelfAttentionLayer layer);
  Value attend_long(Value qkv, std::optional<Value> angles, AttentionLayer layer);
  Value pool(Value input, std::vector<Pooling> modes);
  // Ends such a graph, and returns its number.
  size_t output_rows(Value input);
  // The rows, which are valid until the next call, and their width.
  std::pair<Rows, Index> encode(size_t graph, const PackedBatch& batch);

  Index page_bytes() const { return cache_.page_bytes(); }
  std::byte* page(Index id) const {
    require(is_below(id, cache_.num_pages()), "the page is outside the cache");
    return cache_.page(id);
  }
  void allocate_cache(Index num_pages, Index num_slots, Index max_tokens) {
    cache_.allocate(num_pages, num_slots, max_tokens);
  }

  // For the steps that follow: each sequence's adapter or null, or none at all.
  void use_adapters(std::vector<const Adapter*> adapters) { adapters_ = std::move(adapters); }
  // Likewise: the rows that `load_hidden` gives.
  void use_hidden_rows(Ids rows) { hidden_rows_.assign(rows.begin(), rows.end()); }

  // Throws std::invalid_argument if an index in the step is out of bounds.
  void run(size_t graph, const ForwardBatch& forward, BatchSampler& sampler,
           const SamplingBatch& sampling, const StepOutput& output);

 private:
  static constexpr Index kAnyId = std::numeric_limits<int32_t>::max();

  struct ValueInfo {
    Index width;
    bool is_sampled;  // it has a row for each sample or pooled sequence, or else for each token
    size_t last_reader;
    size_t buffer = 0;
  };
  struct Graph {
    size_t first = 0, end = 0;  // its operations
    Value hidden{};
    const Matrix* head = nullptr;
    float soft_cap = 0;
    bool is_recurrent = false;
    // That its tables have rows for, by `Input`.
    Index num_ids[3] = {kAnyId, kAnyId, kAnyId};
  };
  struct SavedRows {
    Scratch<float> memory;
    Rows rows{};
  };
  using Operation = std::function<void(Rows output)>;

  // Operation i computes value i.
  Value record(Index width, bool is_sampled, std::initializer_list<std::optional<Value>> inputs,
               Operation operation);
  const ValueInfo& info(Value value) const { return values_.at(value.id); }
  bool has_shape(Value value, Index width, bool is_sampled) const;
  Rows rows(Value value) const;
  size_t end_graph(Value output);
  void assign_buffers();
  void run_operations(const Graph& graph);
  void place_rows(const Graph& graph);
  void place_adapters();
  void run_product(Product product, Activation activation, RowAdapters adapters);
  void sample(const Graph& graph, BatchSampler& sampler, const StepOutput& output);

  Machine machine_;
  Arena arena_;
  std::deque<Matrix> matrices_;
  KvCache cache_;
  AttentionRunner attention_;
  LongAttention long_attention_{machine_};
  ExpertsRunner experts_;
  AdapterRunner adapter_runner_{machine_};
  RecurrenceRunner recurrence_{machine_, cache_};
  std::vector<ValueInfo> values_;
  std::vector<Operation> operations_;
  std::vector<Graph> graphs_;
  Graph recording_;

  std::vector<Scratch<float>> buffers_;
  Scratch<float> padded_heads_;                // one per row
  Scratch<float> head_inputs_, head_outputs_;  // [head][row]
  std::vector<Product> head_products_;
  MatmulScratch matmul_scratch_;
  Scratch<float> logits_;
  ForwardBatch forward_;
  SamplingBatch sampling_;
  PackedBatch packed_;
  Scratch<float> self_attention_scratch_;
  std::vector<RowPlace> places_;
  SampledPlaces sampled_;
  Index num_sampled_rows_ = 0;
  std::vector<const Adapter*> adapters_;         // by sequence
  std::vector<const Adapter*> row_adapters_[2];  // by `is_sampled`, and then by row
  SavedRows saved_hidden_[2];                    // by `is_draft`
  std::vector<int32_t> hidden_rows_;
};

}  // namespace tokenmill
