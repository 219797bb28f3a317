// A table whose rows are read from the checkpoint as they are looked up, so it takes no memory.
#pragma once

#include <optional>

#include "runtime/matrix.h"
#include "runtime/step.h"

namespace tokenmill {

class MappedTable {
 public:
  // The source's data must outlive the table.
  MappedTable(const KernelSet& kernels, const SourceTensor& source);

  // The ids must be rows of the source.
  void look_up(Machine& machine, Ids ids, Rows output);

 private:
  void read_tile(Ids ids, Index first_column, std::byte* panel, Rows output) const;

  SourceTensor source_;
  std::optional<BlockPacker> packer_;
  MatmulKernels kernels_;
  Index tile_bytes_;           // of one row, as stored
  Index panel_bytes_;          // of a tile, once packed
  Scratch<std::byte> panels_;  // one per thread
};

}  // namespace tokenmill
