#include "runtime/adapters.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace tokenmill {
namespace {

Index addend_stride(const Matrix& matrix) {
  return round_up(matrix.num_outputs(), kBlock) * (matrix.is_gated() ? 2 : 1);
}

// Whether each of `width` outputs has just one change, as with most adapters.
bool cover_once(std::span<const LowRank> changes, Index width) {
  Index end = 0;
  for (const LowRank& change : changes) {
    if (change.first_output != end) return false;
    end += change.num_outputs;
  }
  return end == width;
}

}  // namespace

void Adapter::add(const Matrix& matrix, bool is_table, LowRank weights) {
  const Index num_inputs = is_table ? matrix.num_outputs() : matrix.num_inputs();
  const Index width = is_table ? round_up(matrix.num_inputs(), kBlock) : addend_stride(matrix);
  require(0 < weights.rank && weights.rank <= kMaxRank &&
              weights.num_inputs == round_up(num_inputs, kBlock) &&
              is_range(weights.first_output, weights.first_output + weights.num_outputs, width),
          "the adapter does not fit the matrix");
  const auto copy = [this](const void* values, Index count) {
    const Index num_bytes = count * (format_ == Format::f32 ? 4 : 2);
    return std::memcpy(arena_.allocate(num_bytes), values, size_t(num_bytes));
  };
  weights.down = copy(weights.down, round_up(weights.rank, kRankGroup) * weights.num_inputs);
  weights.up = copy(weights.up, weights.rank * weights.num_outputs);
  changes_[is_table][&matrix].push_back(weights);
}

std::span<const LowRank> Adapter::changes_to(const Matrix& matrix, bool is_table) const {
  const auto found = changes_[is_table].find(&matrix);
  return found == changes_[is_table].end() ? std::span<const LowRank>{} : found->second;
}

void AdapterRunner::set_addends(std::span<Product> products, RowAdapters adapters) {
  if (adapters.empty()) return;
  tiles_.clear();
  offsets_.clear();
  Index first_row = 0, num_values = 0;
  for (const Product& product : products) {
    const RowAdapters own = rows_of(adapters, first_row, product.input.count);
    const bool is_changed = add_tiles(*product.matrix, false, offsets_.size(), own);
    offsets_.push_back(num_values);
    first_row += product.input.count;
    if (is_changed) num_values += product.input.count * addend_stride(*product.matrix);
  }
  float* addends = addends_.reserve(num_values);
  for (const Tile& tile : tiles_) products[tile.product].addend = addends + offsets_[tile.product];

  machine_.pool.run(std::ssize(tiles_), [&](Index number, int) {
    const Tile& tile = tiles_[size_t(number)];
    const Product& product = products[tile.product];
    const Index stride = addend_stride(*product.matrix);
    LowRankTask task{};
    task.overwrites = cover_once(tile.changes, stride);
    for (Index r = 0; r < tile.num_rows; ++r) {
      task.inputs[r] = product.input[tile.rows[r]];
      task.outputs[r] = addends + offsets_[tile.product] + tile.rows[r] * stride;
      // Unlike 0, this changes no sum's sign.
      if (!task.overwrites) std::fill_n(task.outputs[r], stride, -0.0f);
    }
    run(tile, task);
  });
}

void AdapterRunner::add_to_embeddings(const Matrix& table, Ids token_ids, RowAdapters adapters,
                                      Rows output) {
  tiles_.clear();
  add_tiles(table, true, 0, adapters);
  machine_.pool.run(std::ssize(tiles_), [&](Index number, int) {
    const Tile& tile = tiles_[size_t(number)];
    LowRankTask task{};
    for (Index r = 0; r < tile.num_rows; ++r) {
      task.token_ids[r] = token_ids[size_t(tile.rows[r])];
      task.outputs[r] = output[tile.rows[r]];
    }
    run(tile, task);
  });
}

bool AdapterRunner::add_tiles(const Matrix& matrix, bool is_table, size_t product,
                              RowAdapters adapters) {
  order_.resize(adapters.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](Index row) {
    return std::pair(reinterpret_cast<uintptr_t>(adapters[size_t(row)]), row);
  });
  const size_t first_tile = tiles_.size();
  bool is_changed = false;
  for (const Index row : order_) {
    const Adapter* adapter = adapters[size_t(row)];
    if (tiles_.size() == first_tile || tiles_.back().adapter != adapter ||
        tiles_.back().num_rows == kTileRows) {
      tiles_.push_back({adapter, {}, product, 0, {}});
      if (adapter) tiles_.back().changes = adapter->changes_to(matrix, is_table);
      is_changed |= !tiles_.back().changes.empty();
    }
    Tile& tile = tiles_.back();
    tile.rows[tile.num_rows++] = row;
  }
  if (!is_changed) tiles_.resize(first_tile);
  return is_changed;
}

void AdapterRunner::run(const Tile& tile, LowRankTask& task) const {
  task.num_rows = tile.num_rows;
  for (const LowRank& weights : tile.changes) {
    task.weights = weights;
    machine_.kernels.add_low_rank[tile.adapter->format() != Format::f32](task);
  }
}

}  // namespace tokenmill
