// The contract between the runtime and one instruction set's kernels.
//
// kernel_set.cpp is compiled once per instruction set, so this header holds only plain data: an
// inline function here could be linked from a set that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/stored_layout.h"

namespace tokenmill {

using Index = std::ptrdiff_t;

// Rows of activations and of weights are padded with zeros to whole blocks, so no loop has a tail.
inline constexpr Index kBlock = 64;
inline constexpr Index kPageTokens = 16;
// Softmax runs on spans of keys at fixed absolute positions, which are merged in order.
inline constexpr Index kSpanTokens = 256;
// The most rows that any register tile holds.
inline constexpr Index kTileRows = 6;
// A softmax state is its running maximum and sum, padded to this many floats, then the values.
// Scores count in powers of two. A state that has seen no key has the maximum kNoScore.
inline constexpr Index kStateHeader = 16;
inline constexpr float kLog2E = 1.44269504f, kNoScore = -0x1p127f;

// How numbers are stored. int8 and int4 exist only as packed weights.
enum class Format { f32, f16, bf16, int8, int4 };
inline constexpr int kNumFormats = 5;

enum class Activation {
  none,
  silu,
  gelu_tanh,
  relu,
  gelu,
  tanh,
  relu2,
  sigmoid,
  quick_gelu,
  clamped_swiglu
};

// One panel's weights, before packing.
struct PanelSource {
  Format format;
  const std::byte* const* rows;  // [panel_width]; a null row is all zeros
  Index column_stride_bytes;
  Index num_columns;
};

inline constexpr Index kMatmulWorkspaceBytes = 512 << 10;
inline constexpr Index kMaxTilesPerTask = 48;
// Up to here a product waits for memory, and single panels give the steadiest stream.
inline constexpr Index kMaxStreamingTiles = 4;
// With more tiles, a task of weights that are widened has up to this many panels, of any length.
inline constexpr Index kWidenedPanels = 8;

// output = activation(input · weightsᵀ + bias) + residual, on a range of panels and of row tiles.
struct MatmulTask {
  const std::byte* weights;  // [panel][panel_bytes]
  const std::byte* input;    // [tile][block][row in tile][input_block_bytes]
  Index num_blocks;
  Index panel_bytes;
  const StoredLayout* layout;  // if the weights are a checkpoint's own codes
  const Index* tile_starts;    // [num_tiles + 1]: each tile's first row
  Index num_tiles;
  Index first_panel;
  Index end_panel;
  // If not 0, each panel stands for `num_streams` panels that lie this far apart.
  Index stream_panels;
  const float* bias;  // in panel order, or null
  Activation activation;
  bool is_gated;          // a panel holds gates, then the values they multiply
  const float* residual;  // shaped as the output, or null
  float* output;
  Index output_stride;
  std::byte* workspace;  // kMatmulWorkspaceBytes, of this thread's own
  // Added as the bias is, or null: [row][output_stride], or if gated, [row][2][output_stride].
  const float* addend = nullptr;
};

struct MatmulKernels {
  Index weight_block_bytes;  // kBlock columns of one panel
  Index input_block_bytes;   // kBlock columns of one input row
  // `factors` multiply the columns, or are null. Stored codes are packed by the runtime instead.
  void (*pack_panel)(const PanelSource& source, const float* factors, std::byte* panel);
  void (*prepare_row)(const float* row, const float* factors, Index num_blocks, std::byte* output,
                      Index stride_bytes);
  void (*unpack_row)(const StoredLayout* layout, const std::byte* panel, Index row,
                     Index num_blocks, float* output);
  void (*multiply)(const MatmulTask& task);
  bool is_widened = false;
};

struct StoredKernels {
  MatmulKernels matmul;  // its weight_block_bytes leaves out the headers
  int code_bits;
  int group_columns;  // no fewer may share a scale
  int bias;           // what the dot product takes, less the level
};

inline constexpr Index kRankGroup = 16, kMaxRank = 512;

// An adapter's change to some outputs of a matrix. Inputs and outputs are whole blocks.
struct LowRank {
  const void* down;  // [rank / kRankGroup][input][kRankGroup], padded with zeros
  const void* up;    // [output / kBlock][rank][kBlock]
  Index rank, num_inputs, first_output, num_outputs;
  float scale;
};

// outputs += inputs · down · up * scale.
struct LowRankTask {
  LowRank weights;
  Index num_rows;
  const float* inputs[kTileRows];  // or nulls, to look up each token's row of `down`
  int32_t token_ids[kTileRows];
  float* outputs[kTileRows];
  bool overwrites;  // the outputs, instead of adding to them
};

// How keys and values are stored. The integers have a scale for each token and head.
enum class CacheFormat { f32, int16, int8 };
inline constexpr int kNumCacheFormats = 3;

// One KV head of one layer, for one sequence. cache_formats.h has the layout of a page's slot.
struct HeadCache {
  std::byte* first_slot;  // in page 0
  Index page_stride_bytes;
  const int32_t* page_ids;
  Index key_size, value_size;
  Index key_width, value_width;  // padded to whole vectors of every kernel set
  bool values_are_keys;          // a value is the start of its key, and is not stored again
};

struct AttentionQuery {
  const std::byte* prepared;  // what prepare_query wrote
  int32_t position;
  int32_t first_key, end_key;  // the positions that it sees
  float slope;                 // a score loses this much for each token that its key lies back
};

// Some queries against one span of keys.
struct AttentionTask {
  HeadCache cache;
  Index span;
  float soft_cap;                 // or 0
  const AttentionQuery* queries;  // neither end of their keys ever falls
  Index num_queries;
  float* states;         // [num_queries][kStateHeader + value_width], overwritten
  std::byte* workspace;  // kSpanTokens * value_width floats, if values are keys
};

struct AttentionKernels {
  void (*store)(const HeadCache& cache, Index position, const float* key, const float* value);
  // Writes at most kStateHeader + key_width floats.
  void (*prepare_query)(const HeadCache& cache, const float* query, float scale, std::byte* output);
  void (*attend)(const AttentionTask& task);
  // Turns a state into its value_size outputs.
  void (*finish)(const HeadCache& cache, const float* state, float* output);
};

// Up to `panel_width` consecutive queries of one head, against the keys of their own sequence.
struct SelfAttentionTask {
  const float *queries, *keys, *values;  // of the sequence's first row
  Index stride;
  Index length;
  Index head_size;
  Index first_query, num_queries;
  Index reach_back, reach_ahead;  // the farthest keys that a query sees; at most `length`
  float scale;
  const float* bias;  // or null; by the query's row less the key's, readable a block further
  float* output;      // of the sequence's first row
  Index output_stride;
  float* workspace;  // [2][head_size][kBlock], of this thread's own
};

struct NormTask {
  const float* weight;
  const float* bias;  // or null
  Index width;
  float epsilon;
  bool subtracts_mean;
};

// One row of a convolution in which each channel has its own taps.
struct ConvTask {
  const float* taps;  // [tap][channel]
  const float* bias;  // or null
  Index num_taps;
  Index num_channels;
  Activation activation;
};

// A head's recurrent state is kept in tiles of this many columns.
inline constexpr Index kScanColumns = 32;

struct ScanStep {
  float decay;     // of the state
  float strength;  // of the update
};

// Consecutive rows of one sequence, through one tile.
struct ScanTask {
  float* state;  // [key_size][kScanColumns], updated
  Index key_size;
  Index num_columns;
  Index num_rows;
  bool is_delta;  // or else by Mamba-2's rule
  // The first row's.
  const float *queries, *keys, *values;
  Index channel_stride;
  const ScanStep* steps;
  Index step_stride;
  float skip;  // times the values is added to the output
  float* output;
  Index output_stride;
};

// An RMS norm, and a product with SiLU of the gates.
struct GatedNormTask {
  const float* gates;
  const float* weight;
  Index width;
  float epsilon;
  bool gates_first;
};

// These take any width, and touch nothing past it.
struct RecurrenceKernels {
  void (*convolve)(const ConvTask& task, const float* const* inputs_by_tap, float* output);
  void (*set_length)(float* values, Index width, float length);
  void (*scan)(const ScanTask& task);
  void (*normalize_gated)(const GatedNormTask& task, float* values);
};

struct Peak {
  float value;
  int32_t index;  // the first that holds `value`
  bool saw_nan;
};

struct KernelSet {
  Index panel_width;
  Index num_streams;  // divides the panels in a block of outputs
  MatmulKernels matmul[kNumFormats];
  StoredKernels stored[kNumStoredCodes];
  void (*add_column_squares)(const PanelSource& source, float* sums);
  void (*add_low_rank[2])(const LowRankTask& task);  // for f32 and for f16 weights
  AttentionKernels attention[kNumCacheFormats];
  void (*merge_states)(float* states, const float* later, Index num_states, Index value_width);
  void (*self_attend)(const SelfAttentionTask& task);
  RecurrenceKernels recurrence;
  void (*normalize)(const NormTask& task, const float* input, float* output);
  // The rest take whole blocks.
  // output = values · activation(gates). `output` may be either of them.
  void (*apply_gates)(Activation activation, const float* gates, const float* values,
                      Index num_blocks, float* output);
  void (*cap_softly)(float* values, Index num_blocks, float cap);
  Peak (*find_peak)(const float* values, Index num_blocks);
  // weights = exp((values - shift) * scale), or 0 where values < floor; sums each block.
  void (*exponentiate)(const float* values, Index num_blocks, float shift, float scale, float floor,
                       float* weights, float* block_sums);
  // Zeroes the weights of token `id` and of all that are less likely; sums each block.
  void (*keep_likelier)(const float* logits, Index num_blocks, int32_t id, float* weights,
                        float* block_sums);
  // Reads memory as decoding does and computes nothing, to measure bandwidth.
  int32_t (*read_memory)(const std::byte* data, Index num_bytes);
};

}  // namespace tokenmill
