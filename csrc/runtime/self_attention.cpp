#include "runtime/self_attention.h"

#include <algorithm>

namespace tokenmill {
namespace {

// Normalizes and rotates one row's queries and keys. `padded` has room for a head's whole blocks.
void prepare_heads(const KernelSet& kernels, const SelfAttentionLayer& layer, float* row,
                   const float* angles, float* padded) {
  const Index size = layer.head_size, num_pairs = layer.num_rotated_pairs;
  for (Index head = 0; head < layer.num_heads + layer.num_kv_heads; ++head, row += size) {
    if (const auto& norm = head < layer.num_heads ? layer.query_norm : layer.key_norm;
        !norm.empty()) {
      std::copy_n(row, size, padded);
      kernels.normalize({norm.data(), nullptr, size, layer.norm_epsilon, false}, padded, padded);
      std::copy_n(padded, size, row);
    }
    const Index step = layer.has_adjacent_pairs ? 2 : 1;
    float* partners = row + (layer.has_adjacent_pairs ? 1 : num_pairs);
    for (Index i = 0; i < num_pairs; ++i) {
      const float a = row[i * step], b = partners[i * step];
      row[i * step] = a * angles[i] - b * angles[num_pairs + i];
      partners[i * step] = b * angles[i] + a * angles[num_pairs + i];
    }
  }
}

struct QueryTile {
  Index first_row, length;  // of its sequence
  Index first_query;
};

}  // namespace

void prepare_layer(SelfAttentionLayer& layer, Index qkv_width, Index angles_width) {
  layer.num_rotated_pairs = angles_width / 2;
  require(layer.num_kv_heads > 0 && layer.num_heads > 0 &&
              layer.num_heads % layer.num_kv_heads == 0 &&
              qkv_width == (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_size &&
              angles_width <= layer.head_size && layer.reach >= 0,
          "the heads do not fit their input");
  for (std::vector<float>* norm : {&layer.query_norm, &layer.key_norm}) {
    if (norm->empty()) continue;
    require(std::ssize(*norm) == layer.head_size, "the norms do not fit the heads");
    norm->resize(size_t(round_up(layer.head_size, kBlock)));
  }
  if (layer.bias.empty()) return;
  require(std::ssize(layer.bias) % (2 * layer.num_heads) == layer.num_heads,
          "the bias does not fit the heads");
  layer.bias.resize(layer.bias.size() + kBlock);
}

void self_attend(Machine& machine, Scratch<float>& scratch, const SelfAttentionLayer& layer,
                 Ids row_starts, Rows qkv, Rows angles, Rows output) {
  const Index size = layer.head_size, tile_queries = machine.kernels.panel_width;
  const Index num_distances = (std::ssize(layer.bias) - kBlock) / layer.num_heads;
  std::vector<QueryTile> tiles;
  for (size_t s = 0; s + 1 < row_starts.size(); ++s) {
    const Index length = row_starts[s + 1] - row_starts[s];
    require(layer.bias.empty() || 2 * length - 1 <= num_distances, "a sequence outruns the bias");
    for (Index first = 0; first < length; first += tile_queries) {
      tiles.push_back({row_starts[s], length, first});
    }
  }
  const Index workspace_size = 2 * size * kBlock;
  float* workspaces = scratch.reserve(machine.pool.num_threads() * workspace_size);

  if (layer.num_rotated_pairs || !layer.query_norm.empty()) {
    machine.pool.run(qkv.count, [&](Index row, int thread) {
      prepare_heads(machine.kernels, layer, qkv[row], angles[row],
                    workspaces + thread * workspace_size);
    });
  }
  for (Index row = 0; row < output.count; ++row) {
    std::fill(output[row] + layer.num_heads * size, output[row + 1], 0.0f);
  }
  machine.pool.run(std::ssize(tiles) * layer.num_heads, [&](Index task, int thread) {
    const auto [first_row, length, first_query] = tiles[size_t(task / layer.num_heads)];
    const Index head = task % layer.num_heads, reach = std::min(layer.reach, length);
    const Index kv_head = head / (layer.num_heads / layer.num_kv_heads);
    const float* keys = qkv[first_row] + (layer.num_heads + kv_head) * size;
    machine.kernels.self_attend({
        .queries = qkv[first_row] + head * size,
        .keys = keys,
        .values = keys + layer.num_kv_heads * size,
        .stride = qkv.stride,
        .length = length,
        .head_size = size,
        .first_query = first_query,
        .num_queries = std::min(tile_queries, length - first_query),
        .reach_back = reach,
        .reach_ahead = layer.is_causal ? 0 : reach,
        .scale = layer.scale,
        .bias = layer.bias.empty() ? nullptr
                                   : layer.bias.data() + head * num_distances + num_distances / 2,
        .output = output[first_row] + head * size,
        .output_stride = output.stride,
        .workspace = workspaces + thread * workspace_size,
    });
  });
}

}  // namespace tokenmill
