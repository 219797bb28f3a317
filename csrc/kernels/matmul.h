// The loops around the register tile, for any weight format.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/float_formats.h"

namespace tokenmill {
namespace {

// How far ahead of itself a tile fetches when it is the only one to read its panel. Processors
// with wider vectors have more bandwidth per core, and so need more in flight.
inline constexpr Index kStreamingDistanceBytes = 64 * kPanelWidth / min(kNumStreams, 2);
// Fewer tiles mostly wait for memory, which a pass of widening would leave idle.
inline constexpr Index kMinTilesToWiden = 5;

void add_column_squares(const PanelSource& source, float* sums) {
  for (Index column = 0; column < source.num_columns; column += kBlock) {
    PanelBlock block;
    read_block(source, column, block);
    for (Index c = 0; c < kBlock; ++c) {
      F32 squares{};
      for (const F32& weights : block[c]) squares = multiply_add(weights, weights, squares);
      sums[column + c] += sum_of_lanes(squares);
    }
  }
}

template <class Format>
void pack_panel(const PanelSource& source, const float* factors, std::byte* panel) {
  for (Index column = 0; column < source.num_columns; column += kBlock) {
    std::byte* output = panel + column / kBlock * Format::kWeightBlockBytes;
    PanelBlock block;
    read_block(source, column, block);
    for (Index c = 0; factors && c < kBlock; ++c) {
      for (F32& weights : block[c]) weights *= factors[column + c];
    }
    Format::pack_block(block, output);
  }
}

template <class Format>
void unpack_row(const StoredLayout*, const std::byte* panel, Index row, Index num_blocks,
                float* output) {
  for (Index block = 0; block < num_blocks; ++block) {
    Format::unpack_block(panel + block * Format::kWeightBlockBytes, row, output + block * kBlock);
  }
}

template <class Format>
void prepare_row(const float* row, const float* factors, Index num_blocks, std::byte* output,
                 Index stride_bytes) {
  for (Index block = 0; block < num_blocks; ++block) {
    RowBlock values;
    TOKENMILL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Index at = block * kBlock + v * kLanes;
      values[v] = factors ? load<F32>(row + at) * load<F32>(factors + at) : load<F32>(row + at);
    }
    Format::prepare_block(values, output + block * stride_bytes);
  }
}

void write_tile(const MatmulTask& task, Index panel, Index first_row, Index num_rows,
                const TileSums& sums) {
  const int num_vectors = task.is_gated ? kPanelVectors / 2 : kPanelVectors;
  for (Index r = 0; r < num_rows; ++r) {
    const auto biased = [&](int v) {
      F32 sum = sums[r][v];
      if (task.bias) sum += load<F32>(task.bias + panel * kPanelWidth + v * kLanes);
      if (!task.addend) return sum;
      const int half = v >= num_vectors;
      const Index line = ((first_row + r) << task.is_gated) + half;
      const Index column = ((panel - half) * num_vectors + v) * kLanes;
      return sum + load<F32>(task.addend + line * task.output_stride + column);
    };
    for (int v = 0; v < num_vectors; ++v) {
      const Index at = (first_row + r) * task.output_stride + (panel * num_vectors + v) * kLanes;
      const F32 value = task.is_gated ? biased(v + kPanelVectors / 2) : splat(1.0f);
      F32 result = gated(task.activation, biased(v), value);
      if (task.residual) result += load<F32>(task.residual + at);
      store(task.output + at, result);
    }
  }
}

// With several tiles, each fetches its share of the panels that follow this task's, so that
// memory is busy all the while and not only during the first tile.
Prefetcher plan_prefetch(const MatmulTask& task, const std::byte* panel, Index panel_bytes,
                         Index tile, Index widening) {
  const auto start = reinterpret_cast<uintptr_t>(panel);
  if (task.num_tiles == 1) return {start + kStreamingDistanceBytes, kCacheLineBytes};
  const Index task_bytes = (task.end_panel - task.first_panel) * panel_bytes;
  const Index num_shares = task.num_tiles * widening;
  return {start + uintptr_t(task_bytes + tile * panel_bytes / task.num_tiles),
          (kCacheLineBytes + num_shares - 1) / num_shares};
}

// `panels` are the task's own, from its first on, or a copy of them that is `widening` times wider.
template <class Format>
void multiply_panels(const MatmulTask& task, const std::byte* panels, Index widening) {
  const Index source_bytes = task.panel_bytes, panel_bytes = source_bytes * widening;
  for (Index t = 0; t < task.num_tiles; ++t) {
    const Index first_row = task.tile_starts[t];
    const Index num_rows = task.tile_starts[t + 1] - first_row;
    const std::byte* input = task.input + first_row * task.num_blocks * Format::kInputBlockBytes;
    for (Index p = task.first_panel; p < task.end_panel; ++p) {
      Tile tile;
      tile.input = input;
      tile.num_blocks = task.num_blocks;
      tile.layout = task.layout;
      tile.is_interleaved = task.stream_panels != 0;
      with_row_count(num_rows, [&]<int kRows> {
        for (int s = 0; s < tile.num_streams(); ++s) {
          Stream& stream = tile.streams[s];
          const Index panel = p + s * task.stream_panels;
          stream.panel = panels + (panel - task.first_panel) * panel_bytes;
          stream.prefetcher =
              plan_prefetch(task, task.weights + panel * source_bytes, source_bytes, t, widening);
          copy_sums<kRows>(TileSums{}, stream.sums);
        }
        Format::template multiply_tile<kRows>(tile);
      });
      for (int s = 0; s < tile.num_streams(); ++s) {
        write_tile(task, p + s * task.stream_panels, first_row, num_rows, tile.streams[s].sums);
      }
    }
  }
}

// Into the layout of f32 weights. Their tile does the same arithmetic, so no bit changes.
template <class Format>
void widen_panels(const std::byte* panels, Index num_bytes, std::byte* output) {
  constexpr Index kPairBytes = Format::kWeightBlockBytes / (kBlock / 2);
  for (const std::byte* pair = panels; pair < panels + num_bytes; pair += kPairBytes) {
    TOKENMILL_UNROLL
    for (int i = 0; i < 2 * kPanelVectors; ++i, output += kVectorBytes) {
      store(output, Format::widen(pair, i / kPanelVectors, i % kPanelVectors));
    }
  }
}

template <class Format>
void multiply(const MatmulTask& task) {
  const Index panel_bytes = task.panel_bytes;
  const std::byte* panels = task.weights + task.first_panel * panel_bytes;
  if constexpr (kWidensAhead && requires { Format::widen(panels, 0, 0); }) {
    const Index num_bytes = (task.end_panel - task.first_panel) * panel_bytes;
    if (task.num_tiles >= kMinTilesToWiden && 2 * num_bytes <= kMatmulWorkspaceBytes) {
      widen_panels<Format>(panels, num_bytes, task.workspace);
      return multiply_panels<PlainFormat<F32Storage>>(task, task.workspace, 2);
    }
  }
  multiply_panels<Format>(task, panels, 1);
}

template <class Format>
constexpr MatmulKernels matmul_kernels() {
  return {Format::kWeightBlockBytes, Format::kInputBlockBytes, pack_panel<Format>,
          prepare_row<Format>,       unpack_row<Format>,       multiply<Format>};
}

int32_t read_memory(const std::byte* data, Index num_bytes) {
  const Index stream_bytes = num_bytes / kNumStreams;
  I32 seen{};
  for (const std::byte* first = data; first < data + stream_bytes; first += kCacheLineBytes) {
    TOKENMILL_UNROLL
    for (int s = 0; s < kNumStreams; ++s) {
      const std::byte* line = first + s * stream_bytes;
      prefetch_lines(reinterpret_cast<uintptr_t>(line) + kStreamingDistanceBytes, kCacheLineBytes);
      for (Index at = 0; at < kCacheLineBytes; at += kVectorBytes) seen |= load<I32>(line + at);
    }
  }
  return fold_lanes(seen, max)[0];
}

}  // namespace
}  // namespace tokenmill
