// Recurrent layers over a step. tokenmill/models/recurrence.py says what they compute.
#pragma once

#include <vector>

#include "runtime/kv_cache.h"

namespace tokenmill {

struct ConvLayer {
  Index num_channels;
  std::vector<float> taps;  // [tap][channel]
  std::vector<float> bias;  // empty, or one per channel
  Index state_offset;       // in floats

  Index num_taps() const { return std::ssize(taps) / num_channels; }
  Index state_end() const { return state_offset + std::ssize(taps) - num_channels; }
  void check() const;
};

struct ScanLayer {
  ConvLayer conv;
  bool is_delta;
  Index key_size, value_size;
  Index query_start, key_start, value_start;  // among the channels
  // One of each per head.
  std::vector<Index> key_heads;
  std::vector<float> rates, step_bias, skip;
  float min_step, max_step;
  std::vector<float> norm;  // for all the heads' columns
  Index norm_width;
  float epsilon;
  Index state_offset;  // of [head][tile][key_size][kScanColumns]

  Index num_heads() const { return std::ssize(key_heads); }
  Index value_width() const { return num_heads() * value_size; }
  Index key_width() const { return (conv.num_channels - value_width()) / 2; }
  Index tiles_per_head() const { return divide_up(value_size, kScanColumns); }
  Index tile_floats() const { return key_size * kScanColumns; }
  Index state_end() const { return state_offset + num_heads() * tiles_per_head() * tile_floats(); }
  void check() const;
};

// A sequence's state is a run of floats, laid across pages of the KV cache.
class RecurrenceRunner {
 public:
  RecurrenceRunner(Machine& machine, KvCache& cache) : machine_(machine), cache_(cache) {}

  void add_state(Index end) { state_floats_ = std::max(state_floats_, end); }
  // Throws std::invalid_argument unless the step has a state in the cache for each sequence.
  void begin(const ForwardBatch& batch);
  void scan(const ScanLayer& layer, Rows projected, Rows steps, Rows output);
  void gated_convolution(const ConvLayer& layer, Rows projected, Rows output);

 private:
  // A state that is written once a sequence's rows up to `end_row` are computed.
  struct Write {
    Index end_row;
    const int32_t* pages;
  };
  struct Sequence {
    Index first_row, end_row;
    bool is_new;
    const int32_t* pages;
    size_t first_write, end_write;  // by rising row
  };

  void exchange_history(const ConvLayer& layer, Rows inputs);
  const float* input_at(const ConvLayer& layer, Rows inputs, Index sequence, Index row) const;
  void convolve_row(const ConvLayer& layer, Activation activation, Rows inputs, Index row,
                    float* output) const;
  void scan_tile(const ScanLayer& layer, const Sequence& sequence, Index tile, Rows channels,
                 float* spare, Rows output) const;

  Index page_floats() const { return cache_.page_bytes() / Index{sizeof(float)}; }
  float* address(const int32_t* pages, Index offset) const;
  void read(const Sequence& sequence, Index offset, Index count, float* target) const;
  void write(const int32_t* pages, Index offset, Index count, const float* source) const;

  Machine& machine_;
  KvCache& cache_;
  Index state_floats_ = 0;
  std::vector<Sequence> sequences_;
  std::vector<Write> writes_;
  std::vector<Index> sequence_of_row_;
  Scratch<float> history_;  // [sequence][tap but the last][channel]
  Scratch<float> channels_, spare_tiles_;
  Scratch<ScanStep> steps_;  // [row][head]
};

}  // namespace tokenmill
