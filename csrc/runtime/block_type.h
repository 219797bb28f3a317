// A checkpoint's quantized type, and how its blocks become panels. No value changes on the way:
// packing only moves bits.
#pragma once

#include <span>
#include <vector>

#include "runtime/machine.h"

namespace tokenmill {

// tokenmill/checkpoints/blocks/block_type.py documents the fields of these two.
struct BlockField {
  Number number = Number::none;
  std::vector<std::vector<int>> positions{};  // [item][bit]
  uint32_t flip = 0;
  float bias = 0;
};

struct BlockType {
  Index num_columns;
  Index num_bytes;
  BlockField codes;
  std::vector<float> levels;  // one for each code
  BlockField scale_unit, scale_multiple, minimum_unit, minimum_multiple;
};

class BlockPacker {
 public:
  BlockPacker(const KernelSet& kernels, const BlockType& type);

  const MatmulKernels& kernels() const { return kernels_->matmul; }
  const StoredLayout& layout() const { return layout_; }
  Index panel_bytes(Index num_blocks) const;
  void pack_panel(const PanelSource& source, std::byte* panel) const;

 private:
  // words[to] ^= rotl(source[from], rotation) & mask
  struct Move {
    int to, from, rotation;
    uint32_t mask;
  };

  void choose_kernels(const KernelSet& kernels, const BlockType& type);
  HeaderField place_in_header(const BlockType& type, const BlockField& field, int& next_bit);
  void place_codes(const BlockType& type);
  void place_bit(const BlockType& type, const BlockField& field, int item, int bit, int place);

  const StoredKernels* kernels_;
  StoredLayout layout_{};
  Index panel_width_, block_columns_, block_bytes_;
  int num_f16_words_ = 0;  // the header starts with them
  // For one row of a superblock: its words start as `flips_`.
  std::vector<uint32_t> flips_;
  std::vector<Move> moves_;
};

}  // namespace tokenmill
