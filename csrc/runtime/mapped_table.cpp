#include "runtime/mapped_table.h"

#include <algorithm>

namespace tokenmill {
namespace {

// A tile is this many columns of a panel's worth of rows. Every type's blocks divide it.
constexpr Index kTileColumns = 512;

}  // namespace

MappedTable::MappedTable(const KernelSet& kernels, const SourceTensor& source)
    : source_(source),
      kernels_(kernels.matmul[int(source.format)]),
      tile_bytes_(kTileColumns * source.column_stride_bytes),
      panel_bytes_(kTileColumns / kBlock * kernels_.weight_block_bytes) {
  require(source.column_order.empty(), "a mapped table needs its columns in order");
  if (const BlockType* type = source.block_type) {
    kernels_ = packer_.emplace(kernels, *type).kernels();
    tile_bytes_ = kTileColumns / type->num_columns * type->num_bytes;
    panel_bytes_ = packer_->panel_bytes(kTileColumns / kBlock);
  }
}

void MappedTable::look_up(Machine& machine, Ids ids, Rows output) {
  const Index tile_rows = machine.kernels.panel_width;
  const Index tiles_per_row = divide_up(source_.num_columns, kTileColumns);
  std::byte* panels = panels_.reserve(machine.pool.num_threads() * panel_bytes_);
  machine.pool.run(divide_up(output.count, tile_rows) * tiles_per_row, [&](Index tile, int thread) {
    const Index first = tile / tiles_per_row * tile_rows;
    const Index count = std::min(tile_rows, output.count - first);
    read_tile(ids.subspan(size_t(first), size_t(count)), tile % tiles_per_row * kTileColumns,
              panels + thread * panel_bytes_, {output[first], count, output.stride});
  });
}

// The kernels decode every type from a panel, so the rows pass through one.
void MappedTable::read_tile(Ids ids, Index first_column, std::byte* panel, Rows output) const {
  const std::byte* rows[kBlock] = {};
  std::ranges::transform(ids, rows, [&](int32_t id) {
    return source_.data + id * source_.row_stride_bytes + first_column / kTileColumns * tile_bytes_;
  });
  const Index width = std::min(kTileColumns, source_.num_columns - first_column);
  const PanelSource tile{source_.format, rows, source_.column_stride_bytes, width};
  packer_ ? packer_->pack_panel(tile, panel) : kernels_.pack_panel(tile, nullptr, panel);
  for (Index row = 0; row < output.count; ++row) {
    float* values = output[row] + first_column;
    kernels_.unpack_row(packer_ ? &packer_->layout() : nullptr, panel, row,
                        divide_up(width, kBlock), values);
    std::fill(values + width, values + round_up(width, kBlock), 0.0f);
  }
}

}  // namespace tokenmill
