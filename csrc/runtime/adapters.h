// LoRA adapters, and what they add to the products of the rows that use them.
#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/matrix.h"
#include "runtime/step.h"

namespace tokenmill {

// Its weights lie in the order in which they were added, which should be that of a step.
class Adapter {
 public:
  // `format` is f32 or f16.
  explicit Adapter(Format format) : format_(format) {}
  Adapter(const Adapter&) = delete;

  // Copies the weights. If `is_table`, they change the rows that tokens look up in `matrix`.
  void add(const Matrix& matrix, bool is_table, LowRank weights);

  Format format() const { return format_; }
  std::span<const LowRank> changes_to(const Matrix& matrix, bool is_table) const;

 private:
  Format format_;
  Arena arena_;
  std::unordered_map<const Matrix*, std::vector<LowRank>> changes_[2];  // by `is_table`
};

// By row; null for the base model. It is empty if no row has one.
using RowAdapters = std::span<const Adapter* const>;

inline RowAdapters rows_of(RowAdapters adapters, Index first, Index count) {
  return adapters.empty() ? adapters : adapters.subspan(size_t(first), size_t(count));
}

// A row's result never depends on the other rows. Without an adapter, it is the base model's.
class AdapterRunner {
 public:
  explicit AdapterRunner(Machine& machine) : machine_(machine) {}

  // Sets the addend of each product that an adapter changes. It lasts until the next call.
  // `adapters` has the rows of one product after those of another.
  void set_addends(std::span<Product> products, RowAdapters adapters);
  void add_to_embeddings(const Matrix& table, Ids token_ids, RowAdapters adapters, Rows output);

 private:
  // Rows of one product that have one adapter.
  struct Tile {
    const Adapter* adapter;
    std::span<const LowRank> changes;
    size_t product;
    Index num_rows;
    Index rows[kTileRows];
  };

  // Returns whether an adapter changes the matrix. If none does, it adds no tiles.
  bool add_tiles(const Matrix& matrix, bool is_table, size_t product, RowAdapters adapters);
  void run(const Tile& tile, LowRankTask& task) const;

  Machine& machine_;
  std::vector<Tile> tiles_;
  std::vector<Index> order_;
  std::vector<Index> offsets_;  // by product, into `addends_`
  Scratch<float> addends_;
};

}  // namespace tokenmill
