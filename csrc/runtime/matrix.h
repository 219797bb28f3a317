// A weight matrix, packed into panels, and its product with rows of activations.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/block_type.h"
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
  const BlockType* block_type = nullptr;    // if it is quantized; then a row is a run of blocks
  std::span<const int32_t> column_order{};  // empty, or the input that each column multiplies
};

struct MatrixSource {
  std::span<const SourceTensor> parts;  // their rows are stacked
  std::span<const float> bias;          // empty, or one per stacked row
  std::span<const float> input_sizes;   // empty, or a guess at how large each input column runs
  bool is_gated;                        // the first half of the stack gates the second half
};

class Matrix;

// output = activation(input · matrixᵀ + bias + addend) + residual
struct Product {
  const Matrix* matrix;
  Rows input;
  const float* residual;  // shaped as the output, or null
  Rows output;
  const float* addend = nullptr;  // as in MatmulTask
};

// How one product is shared out. Tiles and tasks are numbered across all the products of a call.
struct ProductPlan {
  Product product;
  Activation activation;
  Index first_tile = 0, num_tiles = 0;
  Index first_tile_start = 0;  // into MatmulScratch::tile_starts
  Index input_offset_bytes = 0;
  Index first_task = 0, panels_per_task = 0, num_panel_groups = 0, num_tile_groups = 0;
  Index stream_panels = 0;
};

struct MatmulScratch {
  Scratch<std::byte> input;
  Scratch<std::byte> workspaces;  // [thread][kMatmulWorkspaceBytes]
  Scratch<float> ungated;         // [row][gates, values], of matrices that hold the two apart
  std::vector<Index> tile_starts;
  std::vector<ProductPlan> plans;
};

class Matrix {
 public:
  // Tensors of floats are packed in `format`, and quantized ones keep their own. Where the type
  // changes within a stack, it does so after the gates, or else after whole blocks of rows.
  Matrix(Machine& machine, Arena& arena, const MatrixSource& source, Format format);

  bool is_gated() const { return is_gated_ || has_gates_apart_; }
  Index num_inputs() const { return num_inputs_; }
  Index num_outputs() const {
    return num_outputs_ + (rest_ && !has_gates_apart_ ? rest_->num_outputs() : 0);
  }
  Index num_bytes() const { return num_panels_ * panel_bytes_ + (rest_ ? rest_->num_bytes() : 0); }

  // Writes one row, padding included.
  void read_row(Index row, float* output) const;

  void multiply(Machine& machine, MatmulScratch& scratch, Rows input, Activation activation,
                const float* residual, Rows output) const;
  // Independent products, in the two rounds of the thread pool that one takes.
  static void multiply_all(Machine& machine, MatmulScratch& scratch,
                           std::span<const Product> products, Activation activation);

 private:
  void pack(Machine& machine, Arena& arena, const MatrixSource& source, Format format);
  // Adds a plan for each type in each matrix.
  static void list_plans(MatmulScratch& scratch, std::span<const Product> products,
                         Activation activation);
  static void apply_gates_apart(Machine& machine, MatmulScratch& scratch,
                                std::span<const Product> products, Activation activation);
  void divide_tasks(ProductPlan& plan, Index min_tasks) const;
  void prepare_tile(const ProductPlan& plan, MatmulScratch& scratch, Index tile, int thread) const;
  void run_task(const ProductPlan& plan, MatmulScratch& scratch, Index task, int thread) const;
  // The stacked row that a panel's lane holds, or a negative number for padding.
  Index stacked_row(Index panel, Index lane) const;
  template <class Function>
  void with_panel_source(const MatrixSource& source, Index panel, const Function& function) const;
  std::vector<float> inverse_column_lengths(Machine& machine, const MatrixSource& source) const;

  const MatmulKernels* kernels_;
  Index panel_width_, num_streams_;
  bool is_gated_;
  bool has_gates_apart_ = false;  // then its own rows are the gates, and the rest the values
  Index num_inputs_, num_outputs_, num_blocks_, num_panels_, panel_bytes_;
  std::byte* panels_;
  std::optional<StoredLayout> layout_;
  std::vector<int32_t> column_order_;
  std::vector<float> bias_;
  std::vector<float> input_factors_;  // empty, or one per column
  std::unique_ptr<Matrix> rest_;      // the rows from where the stack's type changes
};

}  // namespace tokenmill
