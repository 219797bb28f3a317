#include "runtime/recurrence.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace tokenmill {
namespace {

constexpr Index kMaxTaps = 8;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void ConvLayer::check() const {
  require(num_channels > 0 && std::ssize(taps) % num_channels == 0 && state_offset >= 0 &&
              1 < num_taps() && num_taps() <= kMaxTaps &&
              (bias.empty() || std::ssize(bias) == num_channels),
          "the taps do not fit the channels");
}

void ScanLayer::check() const {
  conv.check();
  const auto fits = [&](Index start, Index width) {
    return is_range(start, start + width, conv.num_channels);
  };
  require(key_size > 0 && value_size > 0 && state_offset >= 0 && fits(query_start, key_width()) &&
              fits(key_start, key_width()) && fits(value_start, value_width()) &&
              key_width() % key_size == 0 &&
              std::ranges::all_of(
                  key_heads, [&](Index head) { return is_below(head, key_width() / key_size); }),
          "the heads do not fit the channels");
  require(rates.size() == key_heads.size() && step_bias.size() == rates.size() &&
              skip.size() == rates.size() && std::ssize(norm) == value_width() && norm_width > 0 &&
              value_width() % norm_width == 0 && min_step <= max_step,
          "the weights do not fit the heads");
}

void RecurrenceRunner::begin(const ForwardBatch& batch) {
  if (state_floats_ == 0) return;
  const StateBatch& states = batch.states;
  const size_t num_sequences = batch.slots.size();
  const auto state_pages = size_t(states.state_pages);
  require(states.state_pages * page_floats() >= state_floats_ &&
              states.pages.size() == (num_sequences + states.saved_rows.size()) * state_pages &&
              all_below(states.pages, cache_.num_pages()),
          "a state is outside the cache");
  require(states.num_kept_rows.size() == num_sequences &&
              std::ranges::is_sorted(states.saved_rows) &&
              all_below(states.saved_rows, std::ssize(batch.token_ids)),
          "a state is written outside the step");
  sequences_.clear();
  writes_.clear();
  sequence_of_row_.clear();
  for (size_t s = 0, saved = 0; s < num_sequences; ++s) {
    const Index first = batch.row_starts[s], end = batch.row_starts[s + 1];
    require(is_below(states.num_kept_rows[s] - 1, end - first),
            "a state is written outside its sequence");
    const size_t first_write = writes_.size();
    const int32_t* pages = &states.pages[s * state_pages];
    writes_.push_back({first + states.num_kept_rows[s], pages});
    for (; saved < states.saved_rows.size() && states.saved_rows[saved] < end; ++saved) {
      const int32_t* target = &states.pages[(num_sequences + saved) * state_pages];
      writes_.push_back({states.saved_rows[saved] + 1, target});
    }
    std::ranges::sort(std::span(writes_).subspan(first_write), {}, &Write::end_row);
    sequences_.push_back(
        {first, end, batch.first_positions[s] == 0, pages, first_write, writes_.size()});
    sequence_of_row_.resize(size_t(end), Index(s));
  }
}

void RecurrenceRunner::gated_convolution(const ConvLayer& layer, Rows projected, Rows output) {
  const Index width = layer.num_channels;
  const Rows inputs{channels_.reserve(output.count * output.stride), output.count, output.stride};
  for_each_row(machine_, output.count, [&](Index row) {
    const float* first = projected[row];
    std::transform(first, first + width, first + 2 * width, inputs[row], std::multiplies{});
  });
  exchange_history(layer, inputs);
  for_each_row(machine_, output.count, [&](Index row) {
    float* result = output[row];
    convolve_row(layer, Activation::none, inputs, row, result);
    std::transform(result, result + width, projected[row] + width, result, std::multiplies{});
    std::fill(result + width, result + output.stride, 0.0f);
  });
}

void RecurrenceRunner::scan(const ScanLayer& layer, Rows projected, Rows steps, Rows output) {
  const Index num_rows = output.count, num_heads = layer.num_heads(), width = layer.value_width();
  const Rows inputs{projected.data + width, num_rows, projected.stride};
  // An odd number of cache lines, so that a head's rows do not all share a few cache sets.
  const Index stride = round_up(layer.conv.num_channels, 32) + 16;
  const Rows channels{channels_.reserve(num_rows * stride), num_rows, stride};
  ScanStep* const scan_steps = steps_.reserve(num_rows * num_heads);
  const RecurrenceKernels& kernels = machine_.kernels.recurrence;

  exchange_history(layer.conv, inputs);
  for_each_row(machine_, num_rows, [&](Index row) {
    convolve_row(layer.conv, Activation::silu, inputs, row, channels[row]);
    const float query_length = 1 / std::sqrt(float(layer.key_size));
    for (Index at = 0; layer.is_delta && at < layer.key_width(); at += layer.key_size) {
      kernels.set_length(channels[row] + layer.query_start + at, layer.key_size, query_length);
      kernels.set_length(channels[row] + layer.key_start + at, layer.key_size, 1);
    }
    for (Index head = 0; head < num_heads; ++head) {
      const float step = std::clamp(softplus(steps[row][head] + layer.step_bias[size_t(head)]),
                                    layer.min_step, layer.max_step);
      scan_steps[row * num_heads + head] = {
          std::exp(-layer.rates[size_t(head)] * step),
          layer.is_delta ? 1 / (1 + std::exp(-steps[row][num_heads + head])) : step};
    }
  });

  float* const spares = spare_tiles_.reserve(machine_.pool.num_threads() * layer.tile_floats());
  const Index num_tiles = num_heads * layer.tiles_per_head();
  machine_.pool.run(std::ssize(sequences_) * num_tiles, [&](Index task, int thread) {
    scan_tile(layer, sequences_[size_t(task / num_tiles)], task % num_tiles, channels,
              spares + thread * layer.tile_floats(), output);
  });

  for_each_row(machine_, num_rows, [&](Index row) {
    for (Index at = 0; at < width; at += layer.norm_width) {
      kernels.normalize_gated({projected[row] + at, layer.norm.data() + at, layer.norm_width,
                               layer.epsilon, !layer.is_delta},
                              output[row] + at);
    }
    std::fill(output[row] + width, output[row + 1], 0.0f);
  });
}

// Reads each sequence's earlier inputs from its state, and writes the later ones.
void RecurrenceRunner::exchange_history(const ConvLayer& layer, Rows inputs) {
  const Index width = layer.num_channels, depth = layer.num_taps() - 1;
  float* const history = history_.reserve(std::ssize(sequences_) * depth * width);
  machine_.pool.run(std::ssize(sequences_), [&](Index s, int) {
    const Sequence& sequence = sequences_[size_t(s)];
    read(sequence, layer.state_offset, depth * width, history + s * depth * width);
    for (size_t w = sequence.first_write; w < sequence.end_write; ++w) {
      for (Index i = 0; i < depth; ++i) {
        write(writes_[w].pages, layer.state_offset + i * width, width,
              input_at(layer, inputs, s, writes_[w].end_row - depth + i));
      }
    }
  });
}

// A row before the sequence's first is in its history.
const float* RecurrenceRunner::input_at(const ConvLayer& layer, Rows inputs, Index sequence,
                                        Index row) const {
  const Index num_before = sequences_[size_t(sequence)].first_row - row;
  if (num_before <= 0) return inputs[row];
  const Index depth = layer.num_taps() - 1;
  return history_.data() + ((sequence + 1) * depth - num_before) * layer.num_channels;
}

void RecurrenceRunner::convolve_row(const ConvLayer& layer, Activation activation, Rows inputs,
                                    Index row, float* output) const {
  const Index num_taps = layer.num_taps();
  const float* tapped[kMaxTaps];
  for (Index tap = 0; tap < num_taps; ++tap) {
    tapped[tap] = input_at(layer, inputs, sequence_of_row_[size_t(row)], row + 1 - num_taps + tap);
  }
  const float* bias = layer.bias.empty() ? nullptr : layer.bias.data();
  machine_.kernels.recurrence.convolve(
      {layer.taps.data(), bias, num_taps, layer.num_channels, activation}, tapped, output);
}

// The tile is updated where it lies. It moves to `spare` if it straddles pages, and for drafts.
void RecurrenceRunner::scan_tile(const ScanLayer& layer, const Sequence& sequence, Index tile,
                                 Rows channels, float* spare, Rows output) const {
  const Index head = tile / layer.tiles_per_head(), size = layer.tile_floats();
  const Index first_column = tile % layer.tiles_per_head() * kScanColumns;
  const Index column = head * layer.value_size + first_column;
  const Index key_column = layer.key_heads[size_t(head)] * layer.key_size;
  const Index offset = layer.state_offset + tile * size;
  const bool is_in_place = !sequence.is_new && offset % page_floats() + size <= page_floats();
  float* state = is_in_place ? address(sequence.pages, offset) : spare;
  if (!is_in_place) read(sequence, offset, size, spare);

  Index row = sequence.first_row;
  const auto scan_until = [&](Index end_row) {
    if (row == end_row) return;
    machine_.kernels.recurrence.scan({
        .state = state,
        .key_size = layer.key_size,
        .num_columns = std::min(kScanColumns, layer.value_size - first_column),
        .num_rows = end_row - row,
        .is_delta = layer.is_delta,
        .queries = channels[row] + layer.query_start + key_column,
        .keys = channels[row] + layer.key_start + key_column,
        .values = channels[row] + layer.value_start + column,
        .channel_stride = channels.stride,
        .steps = steps_.data() + row * layer.num_heads() + head,
        .step_stride = layer.num_heads(),
        .skip = layer.skip[size_t(head)],
        .output = output[row] + column,
        .output_stride = output.stride,
    });
    row = end_row;
  };
  for (size_t w = sequence.first_write; w < sequence.end_write; ++w) {
    scan_until(writes_[w].end_row);
    if (state == spare || writes_[w].pages != sequence.pages) {
      write(writes_[w].pages, offset, size, state);
    } else if (row < sequence.end_row) {
      std::copy_n(state, size, spare);
      state = spare;
    }
  }
  scan_until(sequence.end_row);
}

float* RecurrenceRunner::address(const int32_t* pages, Index offset) const {
  return reinterpret_cast<float*>(cache_.page(pages[offset / page_floats()])) +
         offset % page_floats();
}

void RecurrenceRunner::read(const Sequence& sequence, Index offset, Index count,
                            float* target) const {
  if (sequence.is_new) return void(std::fill_n(target, count, 0.0f));
  for (Index at = offset, size; at < offset + count; at += size) {
    size = std::min(offset + count - at, page_floats() - at % page_floats());
    std::copy_n(address(sequence.pages, at), size, target + at - offset);
  }
}

void RecurrenceRunner::write(const int32_t* pages, Index offset, Index count,
                             const float* source) const {
  for (Index at = offset, size; at < offset + count; at += size) {
    size = std::min(offset + count - at, page_floats() - at % page_floats());
    std::copy_n(source + at - offset, size, address(pages, at));
  }
}

}  // namespace tokenmill
