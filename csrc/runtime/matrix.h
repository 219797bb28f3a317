// A weight matrix, packed into panels, and its product with rows of activations.
#pragma once

#include <span>
#include <vector>

#include "runtime/machine.h"
#include "runtime/memory.h"

namespace tokenmill {

// A [num_rows, num_columns] tensor as a checkpoint stores it.
struct SourceTensor {
  Format format;
  const std::byte* data;
  Index num_rows;
  Index num_columns;
  Index row_stride_bytes;
  Index column_stride_bytes;
};

struct MatrixSource {
  std::span<const SourceTensor> parts;  // their rows are stacked
  std::span<const float> bias;          // empty, or one per stacked row
  std::span<const float> input_sizes;   // empty, or a guess at how large each input column runs
  bool is_gated;                        // the first half of the stack gates the second half
};

struct MatmulScratch {
  Scratch<std::byte> input;
  std::vector<Index> tile_starts;
};

class Matrix {
 public:
  Matrix(Machine& machine, Arena& arena, const MatrixSource& source, Format format);

  Index num_inputs() const { return num_inputs_; }
  Index num_outputs() const { return num_outputs_; }
  Index num_bytes() const { return num_panels_ * panel_bytes_; }

  // Writes one row, padding included.
  void read_row(Index row, float* output) const;

  void multiply(Machine& machine, MatmulScratch& scratch, Rows input, Activation activation,
                const float* residual, Rows output) const;

 private:
  // The stacked row that a panel's lane holds, or a negative number for padding.
  Index stacked_row(Index panel, Index lane) const;
  template <class Function>
  void with_panel_source(const MatrixSource& source, Index panel, const Function& function) const;
  std::vector<float> inverse_column_lengths(Machine& machine, const MatrixSource& source) const;

  const MatmulKernels& kernels_;
  Index panel_width_;
  bool is_gated_;
  Index num_inputs_, num_outputs_, num_blocks_, num_panels_, panel_bytes_;
  std::byte* panels_;
  std::vector<float> bias_;
  std::vector<float> input_factors_;  // empty, or one per column
};

}  // namespace tokenmill
