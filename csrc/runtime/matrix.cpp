#include "runtime/matrix.h"

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

constexpr Index kMaxPanelWidth = 64;
// A task's weights stay in the second-level cache while its tiles of rows pass over them.
constexpr Index kTaskWeightBytes = 96 << 10;
constexpr Index kMinTasksPerThread = 8;

// Columns' lengths are taken from a sample of the rows, in sums that no thread count changes.
constexpr Index kMaxSampledRows = 1024;
constexpr Index kNumSquareSums = 8;
constexpr float kMaxFactor = 4;

bool can_share_panels(const SourceTensor& a, const SourceTensor& b) {
  return a.format == b.format && a.block_type == b.block_type &&
         std::ranges::equal(a.column_order, b.column_order);
}

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

// Brings factors to a median of 1, bounds them, and pads them to whole blocks.
std::vector<float> temper(std::vector<float> factors) {
  if (factors.empty()) return factors;
  std::ranges::replace_if(factors, [](float factor) { return !std::isnormal(factor); }, 1.0f);
  std::vector<float> sorted = factors;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  for (float& factor : factors) factor = std::clamp(factor / median, 1 / kMaxFactor, kMaxFactor);
  factors.resize(size_t(round_up(std::ssize(factors), kBlock)), 1);
  return factors;
}

const std::byte* find_row(std::span<const SourceTensor> parts, Index row) {
  for (const SourceTensor& part : parts) {
    if (row < part.num_rows) return part.data + row * part.row_stride_bytes;
    row -= part.num_rows;
  }
  return nullptr;
}

}  // namespace

Matrix::Matrix(Machine& machine, Arena& arena, const MatrixSource& source, Format format)
    : panel_width_(machine.kernels.panel_width),
      num_streams_(machine.kernels.num_streams),
      is_gated_(source.is_gated) {
  require(!source.parts.empty(), "a matrix needs a tensor");
  const SourceTensor& first = source.parts.front();
  size_t num_parts = 0, num_rows = 0;
  for (; num_parts < source.parts.size() && can_share_panels(first, source.parts[num_parts]);
       ++num_parts) {
    num_rows += size_t(source.parts[num_parts].num_rows);
  }
  MatrixSource own = source;
  if (num_parts < source.parts.size()) {
    std::swap(is_gated_, has_gates_apart_);
    require(has_gates_apart_ || num_rows % kBlock == 0, "a stack changes its type inside a block");
    const size_t num_biases = std::min(num_rows, source.bias.size());
    own = {source.parts.first(num_parts), source.bias.first(num_biases), source.input_sizes, false};
    const MatrixSource rest{source.parts.subspan(num_parts), source.bias.subspan(num_biases),
                            source.input_sizes, false};
    require(rest.parts.front().num_columns == own.parts.front().num_columns,
            "stacked tensors must have one width");
    rest_ = std::make_unique<Matrix>(machine, arena, rest, format);
    require(!has_gates_apart_ || (!rest_->rest_ && rest_->num_outputs_ == Index(num_rows)),
            "gates and values need a type each, and as many rows");
  }
  pack(machine, arena, own, format);
}

void Matrix::pack(Machine& machine, Arena& arena, const MatrixSource& source, Format format) {
  const auto& [parts, bias, input_sizes, is_gated] = source;
  const SourceTensor& first = parts.front();
  std::optional<BlockPacker> packer;
  if (first.block_type) layout_ = packer.emplace(machine.kernels, *first.block_type).layout();
  kernels_ = packer ? &packer->kernels() : &machine.kernels.matmul[int(format)];
  Index num_rows = 0;
  for (const SourceTensor& part : parts) {
    require(part.num_columns == first.num_columns &&
                part.column_stride_bytes == first.column_stride_bytes,
            "stacked tensors must have one layout");
    num_rows += part.num_rows;
  }
  const Index rows_per_output = is_gated ? 2 : 1;
  require(num_rows > 0 && num_rows % rows_per_output == 0 && first.num_columns > 0,
          "a matrix is empty or has a gate without a value");
  require(bias.empty() || std::ssize(bias) == num_rows, "a bias needs one value per row");
  require(input_sizes.empty() || std::ssize(input_sizes) == first.num_columns,
          "input sizes need one value per column");
  num_inputs_ = first.num_columns;
  num_outputs_ = num_rows / rows_per_output;
  num_blocks_ = divide_up(num_inputs_, kBlock);
  num_panels_ = round_up(num_outputs_, kBlock) * rows_per_output / panel_width_;
  panel_bytes_ =
      packer ? packer->panel_bytes(num_blocks_) : num_blocks_ * kernels_->weight_block_bytes;
  panels_ = arena.allocate(num_panels_ * panel_bytes_);

  for (Index i = 0; !bias.empty() && i < num_panels_ * panel_width_; ++i) {
    const Index row = stacked_row(i / panel_width_, i % panel_width_);
    bias_.push_back(row < 0 ? 0 : bias[size_t(row)]);
  }
  if (packer) {
    column_order_.assign(first.column_order.begin(), first.column_order.end());
    const auto is_input = [&](Index column) { return column >= 0 && column < num_inputs_; };
    require(column_order_.empty() || (std::ssize(column_order_) == num_inputs_ &&
                                      std::ranges::all_of(column_order_, is_input) &&
                                      num_inputs_ <= kMatmulWorkspaceBytes / Index{sizeof(float)}),
            "an order of columns needs an input for each, and at most 65,536");
    return machine.pool.run(num_panels_, [&](Index panel, int) {
      with_panel_source(source, panel, [&](const PanelSource& weights) {
        packer->pack_panel(weights, panels_ + panel * panel_bytes_);
      });
    });
  }
  // Before quantizing, columns are multiplied by factors, and inputs are later divided by them.
  // A group's largest value sets its rounding error, so the factors even out whichever side
  // dominates the error: the weights in int4, and in int8 the inputs, where their sizes are known.
  std::vector<float> factors;
  if (format == Format::int4) factors = temper(inverse_column_lengths(machine, source));
  if (format == Format::int8) factors = temper({input_sizes.begin(), input_sizes.end()});
  for (const float factor : factors) input_factors_.push_back(1 / factor);
  machine.pool.run(num_panels_, [&](Index panel, int) {
    with_panel_source(source, panel, [&](const PanelSource& weights) {
      kernels_->pack_panel(weights, data_or_null(factors), panels_ + panel * panel_bytes_);
    });
  });
}

template <class Function>
void Matrix::with_panel_source(const MatrixSource& source, Index panel,
                               const Function& function) const {
  const std::byte* rows[kMaxPanelWidth] = {};
  for (Index lane = 0; lane < panel_width_; ++lane) {
    if (const Index row = stacked_row(panel, lane); row >= 0)
      rows[lane] = find_row(source.parts, row);
  }
  const SourceTensor& first = source.parts.front();
  function(PanelSource{first.format, rows, first.column_stride_bytes, num_inputs_});
}

// The reciprocal of each column's length, over a sample of the rows.
std::vector<float> Matrix::inverse_column_lengths(Machine& machine,
                                                  const MatrixSource& source) const {
  const Index width = num_blocks_ * kBlock;
  const Index panel_step = divide_up(num_panels_ * panel_width_, kMaxSampledRows);
  std::vector<float> squares(size_t(kNumSquareSums * width));
  machine.pool.run(kNumSquareSums, [&](Index sum, int) {
    for (Index panel = sum * panel_step; panel < num_panels_;
         panel += kNumSquareSums * panel_step) {
      with_panel_source(source, panel, [&](const PanelSource& weights) {
        machine.kernels.add_column_squares(weights, squares.data() + sum * width);
      });
    }
  });
  std::vector<float> inverses;
  for (Index column = 0; column < num_inputs_; ++column) {
    float total = 0;
    for (Index sum = 0; sum < kNumSquareSums; ++sum) total += squares[size_t(sum * width + column)];
    inverses.push_back(1 / std::sqrt(total));
  }
  return inverses;
}

Index Matrix::stacked_row(Index panel, Index lane) const {
  const Index outputs_per_panel = is_gated_ ? panel_width_ / 2 : panel_width_;
  const Index output = panel * outputs_per_panel + lane % outputs_per_panel;
  return output < num_outputs_ ? output + lane / outputs_per_panel * num_outputs_ : -1;
}

void Matrix::read_row(Index row, float* output) const {
  if (row >= num_outputs_) return rest_->read_row(row - num_outputs_, output);
  kernels_->unpack_row(layout_ ? &*layout_ : nullptr, panels_ + row / panel_width_ * panel_bytes_,
                       row % panel_width_, num_blocks_, output);
  std::ranges::transform(input_factors_, std::span(output, input_factors_.size()), output,
                         std::multiplies{});
  const std::vector<float> stored(output, output + column_order_.size());
  for (size_t c = 0; c < stored.size(); ++c) output[column_order_[c]] = stored[c];
  std::fill(output + num_inputs_, output + num_blocks_ * kBlock, 0.0f);
}

void Matrix::multiply(Machine& machine, MatmulScratch& scratch, Rows input, Activation activation,
                      const float* residual, Rows output) const {
  const Product product{this, input, residual, output};
  multiply_all(machine, scratch, {&product, 1}, activation);
}

void Matrix::multiply_all(Machine& machine, MatmulScratch& scratch,
                          std::span<const Product> products, Activation activation) {
  list_plans(scratch, products, activation);
  std::vector<ProductPlan>& plans = scratch.plans;
  scratch.tile_starts.clear();
  Index num_tiles = 0, num_tasks = 0, input_bytes = 0;
  for (ProductPlan& plan : plans) {
    const Matrix& matrix = *plan.product.matrix;
    const Index num_rows = plan.product.input.count;
    plan.num_tiles = divide_up(num_rows, kTileRows);
    plan.first_tile = num_tiles;
    plan.first_tile_start = std::ssize(scratch.tile_starts);
    plan.input_offset_bytes = input_bytes;
    plan.first_task = num_tasks;
    // Tiles of nearly equal height: 7 rows run faster as 4 and 3 than as 6 and 1.
    for (Index t = 0; t <= plan.num_tiles; ++t) {
      scratch.tile_starts.push_back(t * num_rows / plan.num_tiles);
    }
    matrix.divide_tasks(
        plan, divide_up(kMinTasksPerThread * machine.pool.num_threads(), std::ssize(plans)));
    num_tiles += plan.num_tiles;
    num_tasks += plan.num_panel_groups * plan.num_tile_groups;
    input_bytes += num_rows * matrix.num_blocks_ * matrix.kernels_->input_block_bytes;
  }
  scratch.input.reserve(input_bytes);
  scratch.workspaces.reserve(machine.pool.num_threads() * kMatmulWorkspaceBytes);

  machine.pool.run(num_tiles, [&](Index tile, int thread) {
    const ProductPlan& plan =
        std::ranges::upper_bound(plans, tile, {}, &ProductPlan::first_tile)[-1];
    plan.product.matrix->prepare_tile(plan, scratch, tile - plan.first_tile, thread);
  });
  machine.pool.run(num_tasks, [&](Index task, int thread) {
    const ProductPlan& plan =
        std::ranges::upper_bound(plans, task, {}, &ProductPlan::first_task)[-1];
    plan.product.matrix->run_task(plan, scratch, task - plan.first_task, thread);
  });
  apply_gates_apart(machine, scratch, products, activation);
  for (const ProductPlan& plan : plans) {
    if (plan.activation != Activation::sigmoid) continue;  // the others leave padding at zero
    const Index width = plan.product.matrix->num_outputs_;
    for (Index row = 0; row < plan.product.input.count; ++row) {
      std::fill_n(plan.product.output[row] + width, round_up(width, kBlock) - width, 0.0f);
    }
  }
}

void Matrix::list_plans(MatmulScratch& scratch, std::span<const Product> products,
                        Activation activation) {
  Index num_ungated = 0;
  for (const Product& product : products) {
    num_ungated +=
        product.matrix->has_gates_apart_ * product.input.count * 2 * product.output.stride;
  }
  float* ungated = scratch.ungated.reserve(num_ungated);
  scratch.plans.clear();
  for (Product product : products) {
    const bool has_gates_apart = product.matrix->has_gates_apart_;
    if (has_gates_apart) {
      require(!product.residual, "gates of another type take no residual");
      product.output = {ungated, product.input.count, 2 * product.output.stride};
      ungated = product.output[product.input.count];
    }
    for (; product.matrix && product.input.count; product.matrix = product.matrix->rest_.get()) {
      scratch.plans.push_back({product, has_gates_apart ? Activation::none : activation});
      const Index width =
          has_gates_apart ? product.output.stride / 2 : product.matrix->num_outputs_;
      product.output.data += width;
      if (product.residual) product.residual += width;
      if (product.addend) product.addend += width;
    }
  }
}

void Matrix::apply_gates_apart(Machine& machine, MatmulScratch& scratch,
                               std::span<const Product> products, Activation activation) {
  const float* ungated = scratch.ungated.data();
  for (const Product& product : products) {
    if (!product.matrix->has_gates_apart_) continue;
    const Index stride = product.output.stride;
    for_each_row(machine, product.input.count, [&](Index row) {
      const float* gates = ungated + 2 * row * stride;
      machine.kernels.apply_gates(activation, gates, gates + stride,
                                  divide_up(product.matrix->num_outputs_, kBlock),
                                  product.output[row]);
    });
    ungated += 2 * product.input.count * stride;
  }
}

void Matrix::divide_tasks(ProductPlan& plan, Index min_tasks) const {
  const Index num_tiles = plan.num_tiles;
  const Index max_panels = kernels_->is_widened ? kWidenedPanels : kTaskWeightBytes / panel_bytes_;
  plan.panels_per_task = num_tiles <= kMaxStreamingTiles
                             ? 1
                             : std::max(Index{1}, std::min(max_panels, num_panels_ / min_tasks));
  // A lone tile takes its panels from far apart, so that each stream runs on into the next task.
  plan.stream_panels = num_tiles == 1 && num_streams_ > 1 ? num_panels_ / num_streams_ : 0;
  plan.num_panel_groups =
      plan.stream_panels ? plan.stream_panels : divide_up(num_panels_, plan.panels_per_task);
  plan.num_tile_groups = std::max(
      divide_up(num_tiles, kMaxTilesPerTask),
      std::min(divide_up(num_tiles, kMaxStreamingTiles), min_tasks / plan.num_panel_groups));
}

void Matrix::prepare_tile(const ProductPlan& plan, MatmulScratch& scratch, Index tile,
                          int thread) const {
  const Index* start = scratch.tile_starts.data() + plan.first_tile_start + tile;
  const Index num_rows = start[1] - start[0], block_bytes = kernels_->input_block_bytes;
  std::byte* prepared =
      scratch.input.data() + plan.input_offset_bytes + *start * num_blocks_ * block_bytes;
  for (Index r = 0; r < num_rows; ++r) {
    const float* row = plan.product.input[*start + r];
    if (!column_order_.empty()) {
      auto* sorted =
          reinterpret_cast<float*>(scratch.workspaces.data() + thread * kMatmulWorkspaceBytes);
      std::ranges::transform(column_order_, sorted, [row](int32_t input) { return row[input]; });
      std::fill(sorted + num_inputs_, sorted + num_blocks_ * kBlock, 0.0f);
      row = sorted;
    }
    kernels_->prepare_row(row, data_or_null(input_factors_), num_blocks_,
                          prepared + r * block_bytes, num_rows * block_bytes);
  }
}

void Matrix::run_task(const ProductPlan& plan, MatmulScratch& scratch, Index task,
                      int thread) const {
  const Index first_panel = task % plan.num_panel_groups * plan.panels_per_task;
  const Index tile_group = task / plan.num_panel_groups;
  const Index first_tile = tile_group * plan.num_tiles / plan.num_tile_groups;
  kernels_->multiply({
      .weights = panels_,
      .input = scratch.input.data() + plan.input_offset_bytes,
      .num_blocks = num_blocks_,
      .panel_bytes = panel_bytes_,
      .layout = layout_ ? &*layout_ : nullptr,
      .tile_starts = scratch.tile_starts.data() + plan.first_tile_start + first_tile,
      .num_tiles = (tile_group + 1) * plan.num_tiles / plan.num_tile_groups - first_tile,
      .first_panel = first_panel,
      .end_panel = std::min(first_panel + plan.panels_per_task, num_panels_),
      .stream_panels = plan.stream_panels,
      .bias = data_or_null(bias_),
      .activation = plan.activation,
      .is_gated = is_gated_,
      .residual = plan.product.residual,
      .output = plan.product.output.data,
      .output_stride = plan.product.output.stride,
      .workspace = scratch.workspaces.data() + thread * kMatmulWorkspaceBytes,
      .addend = plan.product.addend,
  });
}

}  // namespace tokenmill
