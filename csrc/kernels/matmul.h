// The loops around the register tile, for any weight format.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/float_formats.h"

namespace tokenmill {
namespace {

// How far ahead of itself a tile fetches when it is the only one to read its panel. Processors
// with wider vectors have more bandwidth per core, and so need more in flight. Several streams
// need little each: on Zen 3, int8 loses a seventh of its speed at 1,024 bytes.
inline constexpr Index kStreamingDistanceBytes = kNumStreams > 1 ? 384 : 128 * kPanelWidth;
// The workspace holds sums between chunks of columns, and then one widened chunk, which fills half
// of a small second-level cache. Whole blocks may take it a little past that.
inline constexpr Index kWaitingSumsBytes = kWidenedPanels * kMaxTilesPerTask * sizeof(TileSums);
inline constexpr Index kWidenedBytes = 256 << 10;
static_assert(!kWidensAhead ||
              kWaitingSumsBytes + kWidenedBytes + kWidenedPanels * sizeof(PanelBlock) <=
                  kMatmulWorkspaceBytes);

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

// In a narrow model, a tile is so short that deciding for each vector would take a tenth of it.
template <Activation kActivation>
void write_ungated_tile(const MatmulTask& task, Index panel, Index first_row, Index num_rows,
                        const TileSums& sums) {
  const Index stride = task.output_stride;
  const float *bias = task.bias, *residual = task.residual;
  float* output = task.output;
  for (Index r = 0, at = first_row * stride + panel * kPanelWidth; r < num_rows;
       ++r, at += stride) {
    F32 row[kPanelVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      row[v] = bias ? sums[r][v] + load<F32>(bias + panel * kPanelWidth + v * kLanes) : sums[r][v];
    }
    TOKENMILL_UNROLL
    for (F32& value : row) value = activate(kActivation, value);
    TOKENMILL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Index own = at + v * kLanes;
      store(output + own, residual ? row[v] + load<F32>(residual + own) : row[v]);
    }
  }
}

void write_tile(const MatmulTask& task, Index panel, Index first_row, Index num_rows,
                const TileSums& sums) {
  if (!task.is_gated && !task.addend) {
    if (task.activation == Activation::none) {
      return write_ungated_tile<Activation::none>(task, panel, first_row, num_rows, sums);
    }
    if (task.activation == Activation::gelu) {
      return write_ungated_tile<Activation::gelu>(task, panel, first_row, num_rows, sums);
    }
  }
  const int num_vectors = task.is_gated ? kPanelVectors / 2 : kPanelVectors;
  for (Index r = 0; r < num_rows; ++r) {
    const auto biased = [&](int v) {
      F32 sum = sums[r][v];
      if (task.bias) sum += load<F32>(task.bias + panel * kPanelWidth + v * kLanes);
      if (!task.addend) return sum;
      const int half = v >= num_vectors;
      const Index line = ((first_row + r) << task.is_gated) + half;
      const Index column = ((panel - half) * num_vectors + v) * kLanes;
      const float* addend = task.addend + line * task.output_stride + column;
      // The next tile's: its rows lie too far apart for the processor to foresee them.
      const Index tile_bytes = (num_rows << task.is_gated) * task.output_stride * 4;
      prefetch_lines(reinterpret_cast<uintptr_t>(addend) + uintptr_t(tile_bytes), kVectorBytes);
      return sum + load<F32>(addend);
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

// Some columns of a task's panels.
struct Chunk {
  Index first_block, num_blocks;
  Index offset_bytes, num_bytes;  // in a panel
  Index next_bytes;               // from here to what is read next in this panel's place
};

// With several tiles, each fetches its share of the chunk that follows, so that memory is busy all
// the while and not only during the first tile.
Prefetcher plan_prefetch(const MatmulTask& task, const Chunk& chunk, Index panel, Index tile,
                         Index widening) {
  const auto start =
      reinterpret_cast<uintptr_t>(task.weights + panel * task.panel_bytes + chunk.offset_bytes);
  if (task.num_tiles == 1) return {start + kStreamingDistanceBytes, kCacheLineBytes};
  const Index num_shares = task.num_tiles * widening;
  return {start + uintptr_t(chunk.next_bytes + tile * chunk.num_bytes / task.num_tiles),
          (kCacheLineBytes + num_shares - 1) / num_shares};
}

// A tile's output is written long after it starts, and would otherwise be fetched only then.
void prefetch_output(const MatmulTask& task, Index panel, Index first_row, Index num_rows) {
  for (Index r = 0; r < num_rows; ++r) {
    const Index at = (first_row + r) * task.output_stride + (panel * kPanelWidth >> task.is_gated);
    for (Index c = 0; c < kPanelWidth >> task.is_gated; c += kCacheLineBytes / 4) {
      __builtin_prefetch(task.output + at + c, 1, 2);
      if (task.residual) __builtin_prefetch(task.residual + at + c, 0, 2);
    }
  }
}

// `panels` is the chunk in the task's first panel, or in a copy that is `widening` times wider.
// Between chunks the sums wait in the workspace, so each is still one run along its row.
template <class Format>
void multiply_chunk(const MatmulTask& task, const Chunk& chunk, const std::byte* panels,
                    Index stride_bytes, Index widening) {
  static constexpr TileSums kZeros = {};
  const bool is_last = chunk.first_block + chunk.num_blocks == task.num_blocks;
  auto* waiting = reinterpret_cast<TileSums*>(task.workspace);
  for (Index t = 0; t < task.num_tiles; ++t) {
    const Index first_row = task.tile_starts[t];
    const Index num_rows = task.tile_starts[t + 1] - first_row;
    const Index first_input = first_row * task.num_blocks + chunk.first_block * num_rows;
    for (Index p = task.first_panel; p < task.end_panel; ++p, ++waiting) {
      if (is_last && task.num_tiles > kMaxStreamingTiles) {
        prefetch_output(task, p, first_row, num_rows);
      }
      Tile tile;
      tile.input = task.input + first_input * Format::kInputBlockBytes;
      tile.num_blocks = chunk.num_blocks;
      tile.layout = task.layout;
      tile.is_interleaved = task.stream_panels != 0;
      with_row_count(num_rows, [&]<int kRows> {
        for (int s = 0; s < tile.num_streams(); ++s) {
          Stream& stream = tile.streams[s];
          const Index panel = p + s * task.stream_panels;
          stream.panel = panels + (panel - task.first_panel) * stride_bytes;
          stream.prefetcher = plan_prefetch(task, chunk, panel, t, widening);
          copy_sums<kRows>(chunk.first_block ? *waiting : kZeros, stream.sums);
        }
        Format::template multiply_tile<kRows>(tile);
        if (!is_last) copy_sums<kRows>(tile.streams[0].sums, *waiting);
      });
      for (int s = 0; is_last && s < tile.num_streams(); ++s) {
        write_tile(task, p + s * task.stream_panels, first_row, num_rows, tile.streams[s].sums);
      }
    }
  }
}

// Into the layout of f32 weights. Their tile does the same arithmetic, so no bit changes.
template <class Format>
void widen_panel(const std::byte* panel, Index num_bytes, std::byte* output) {
  constexpr Index kPairBytes = Format::kWeightBlockBytes / (kBlock / 2);
  for (const std::byte* pair = panel; pair < panel + num_bytes; pair += kPairBytes) {
    TOKENMILL_UNROLL
    for (int i = 0; i < 2 * kPanelVectors; ++i, output += kVectorBytes) {
      store(output, Format::widen(pair, i / kPanelVectors, i % kPanelVectors));
    }
  }
}

template <class Format>
inline constexpr bool kIsWidened = kWidensAhead && requires { Format::widen(nullptr, 0, 0); };

template <class Format>
void multiply(const MatmulTask& task) {
  const Index num_panels = task.end_panel - task.first_panel, panel_bytes = task.panel_bytes;
  const std::byte* panels = task.weights + task.first_panel * panel_bytes;
  if constexpr (kIsWidened<Format>) {
    if (task.num_tiles > kMaxStreamingTiles) {
      constexpr Index kBlockBytes = Format::kWeightBlockBytes;
      const Index num_chunks = (2 * num_panels * panel_bytes - 1) / kWidenedBytes + 1;
      const Index chunk_blocks = (task.num_blocks - 1) / num_chunks + 1;
      std::byte* wide = task.workspace + kWaitingSumsBytes;
      for (Index first = 0; first < task.num_blocks; first += chunk_blocks) {
        const Index count = min(chunk_blocks, task.num_blocks - first);
        const Index offset = first * kBlockBytes, num_bytes = count * kBlockBytes;
        const Index next_bytes =
            offset + num_bytes < panel_bytes ? num_bytes : num_panels * panel_bytes - offset;
        for (Index p = 0; p < num_panels; ++p) {
          widen_panel<Format>(panels + p * panel_bytes + offset, num_bytes,
                              wide + 2 * p * num_bytes);
        }
        multiply_chunk<PlainFormat<F32Storage>>(task, {first, count, offset, num_bytes, next_bytes},
                                                wide, 2 * num_bytes, 2);
      }
      return;
    }
  }
  multiply_chunk<Format>(task, {0, task.num_blocks, 0, panel_bytes, num_panels * panel_bytes},
                         panels, panel_bytes, 1);
}

template <class Format>
constexpr MatmulKernels matmul_kernels() {
  return {Format::kWeightBlockBytes, Format::kInputBlockBytes, pack_panel<Format>,
          prepare_row<Format>,       unpack_row<Format>,       multiply<Format>,
          kIsWidened<Format>};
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
