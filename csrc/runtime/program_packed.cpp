// The part of Program that records and runs graphs over whole sequences.
#include <algorithm>
#include <cmath>

#include "runtime/program.h"

namespace tokenmill {
namespace {

// Of the rows from `first` to before `end`. The sequence itself begins at `start`.
void pool_rows(Pooling mode, Rows rows, Index start, Index first, Index end, Index width,
               float* __restrict output) {
  if (mode == Pooling::first || mode == Pooling::last || mode == Pooling::max) {
    std::copy_n(rows[mode == Pooling::last ? end - 1 : first], width, output);
    for (Index row = first + 1; mode == Pooling::max && row < end; ++row) {
      for (Index c = 0; c < width; ++c) output[c] = std::max(output[c], rows[row][c]);
    }
    return;
  }
  float total_weight = 0;
  for (Index row = first; row < end; ++row) {
    const float weight = mode == Pooling::weighted_mean ? float(row - start + 1) : 1;
    for (Index c = 0; c < width; ++c) output[c] += rows[row][c] * weight;
    total_weight += weight;
  }
  const float divisor = mode == Pooling::mean_sqrt_len ? std::sqrt(total_weight) : total_weight;
  for (Index c = 0; c < width; ++c) output[c] /= divisor;
}

}  // namespace

Value Program::input_rows(size_t index, Index width) {
  return record(width, false, {}, [=, this](Rows output) {
    require(index < packed_.rows.size() && std::ssize(packed_.rows[index]) == output.count * width,
            "the input rows do not fit the graph");
    for_each_row(machine_, output.count, [&](Index row) {
      float* end = std::copy_n(packed_.rows[index].data() + row * width, width, output[row]);
      std::fill(end, output[row + 1], 0.0f);
    });
  });
}

Value Program::self_attend(Value qkv, std::optional<Value> angles, SelfAttentionLayer layer) {
  require(!info(qkv).is_sampled && !(angles && info(*angles).is_sampled), "the rows are pooled");
  prepare_layer(layer, info(qkv).width, angles ? info(*angles).width : 0);
  return record(layer.num_heads * layer.head_size, false, {qkv, angles}, [=, this](Rows output) {
    const Ids starts = layer.is_segmented ? packed_.segment_starts : packed_.row_starts;
    require(is_partition(starts, output.count), "the segments do not partition the rows");
    tokenmill::self_attend(machine_, self_attention_scratch_, layer, starts, rows(qkv),
                           angles ? rows(*angles) : Rows{}, output);
  });
}

Value Program::attend_long(Value qkv, std::optional<Value> angles, AttentionLayer layer) {
  layer.num_rotated_pairs = angles ? info(*angles).width / 2 : 0;
  layer.complete();
  require(has_shape(qkv, layer.input_width(), false), "the heads do not fit their input");
  long_attention_.add_layer(layer);
  return record(layer.output_width(), false, {qkv, angles}, [=, this](Rows output) {
    require(packed_.row_starts.size() == 2, "long sequences come one at a time");
    long_attention_.run(layer, rows(qkv), angles ? rows(*angles) : Rows{}, output);
  });
}

Value Program::pool(Value input, std::vector<Pooling> modes) {
  const Index width = info(input).width;
  require(!info(input).is_sampled && !modes.empty(), "there is nothing to pool");
  return record(width * std::ssize(modes), true, {input}, [=, this](Rows output) {
    const Ids starts = packed_.row_starts, num_unpooled = packed_.num_unpooled;
    machine_.pool.run(output.count, [&](Index sequence, int) {
      const auto s = size_t(sequence);
      const Index first = starts[s] + (num_unpooled.empty() ? 0 : num_unpooled[s]);
      std::fill(output[sequence], output[sequence + 1], 0.0f);
      for (Index i = 0; i < std::ssize(modes); ++i) {
        pool_rows(modes[size_t(i)], rows(input), starts[s], first, starts[s + 1], width,
                  output[sequence] + i * width);
      }
    });
  });
}

size_t Program::output_rows(Value input) {
  require(input.id >= recording_.first, "a value belongs to another graph");
  return end_graph(input);
}

std::pair<Rows, Index> Program::encode(size_t number, const PackedBatch& batch) {
  const Graph& graph = graphs_.at(number);
  const Ids starts = batch.row_starts;
  const Index num_rows = std::ssize(batch.positions);
  require(!graph.head, "the graph gives logits");
  require(is_partition(starts, num_rows), "the sequences do not partition the rows");
  const auto fits = [&](Ids ids, Input input) {
    const Index num_ids = graph.num_ids[int(input)];
    return num_ids == kAnyId || (std::ssize(ids) == num_rows && all_below(ids, num_ids));
  };
  require(fits(batch.token_ids, Input::token_ids) && fits(batch.positions, Input::positions) &&
              fits(batch.token_types, Input::token_types),
          "an id is outside its table");
  for (size_t s = 0; s < batch.num_unpooled.size(); ++s) {
    require(batch.num_unpooled.size() + 1 == starts.size() &&
                is_below(batch.num_unpooled[s], starts[s + 1] - starts[s]),
            "a sequence has no rows to pool");
  }
  packed_ = batch;
  forward_ = {.token_ids = batch.token_ids, .row_starts = starts};
  num_sampled_rows_ = std::ssize(starts) - 1;
  for (auto& adapters : row_adapters_) adapters.clear();
  places_.clear();
  for (const int32_t position : batch.positions) places_.push_back({position, 0});
  run_operations(graph);
  return {rows(graph.hidden), info(graph.hidden).width};
}

}  // namespace tokenmill
