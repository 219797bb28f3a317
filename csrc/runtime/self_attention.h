// One layer's attention over whole sequences, without a cache: head norms, rope, sharing the work.
#pragma once

#include <vector>

#include "runtime/machine.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace tokenmill {

// tokenmill/models/packed_ops.py documents the fields. Empty turns an option off.
struct SelfAttentionLayer {
  Index num_heads = 0;
  Index num_kv_heads = 0;
  Index head_size = 0;
  float scale = 1;
  Index reach = 0;
  bool is_causal = false;
  bool is_segmented = false;
  bool has_adjacent_pairs = false;
  std::vector<float> query_norm{}, key_norm{};
  float norm_epsilon = 0;
  std::vector<float> bias{};    // [head][distance], with the distance 0 in the middle
  Index num_rotated_pairs = 0;  // filled in when the layer is recorded
};

// Checks the layer against the widths of its inputs, and pads its vectors for the kernels.
void prepare_layer(SelfAttentionLayer& layer, Index qkv_width, Index angles_width);

// A row of `qkv` holds all query heads, then keys, then values, and is overwritten.
void self_attend(Machine& machine, Scratch<float>& scratch, const SelfAttentionLayer& layer,
                 Ids row_starts, Rows qkv, Rows angles, Rows output);

}  // namespace tokenmill
