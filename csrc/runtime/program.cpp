#include "runtime/program.h"

#include <algorithm>
#include <cmath>

#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

// Logits exist for this many rows at a time, however long a prompt is scored.
constexpr Index kMaxLogitRows = 8 * kTileRows;

}  // namespace

Program::Program(const std::string& kernel_set, int num_threads, Format cache_format)
    : machine_{find_kernel_set(kernel_set), ThreadPool(std::max(num_threads, 1))},
      cache_(cache_format == Format::f32 ? Format::f32 : Format::f16),
      attention_(machine_, cache_),
      experts_(machine_) {}

const Matrix& Program::pack(const MatrixSource& source, Format format) {
  return matrices_.emplace_back(machine_, arena_, source, format);
}

Value Program::record(Index width, bool is_per_pick,
                      std::initializer_list<std::optional<Value>> inputs, Operation operation) {
  require(!head_, "the recording has ended");
  const size_t id = values_.size();
  for (const std::optional<Value>& input : inputs) {
    if (input) values_.at(input->id).last_reader = id;
  }
  values_.push_back({width, is_per_pick, id});
  operations_.push_back(std::move(operation));
  return {id};
}

bool Program::has_shape(Value value, Index width, bool is_per_pick) const {
  return info(value).width == width && info(value).is_per_pick == is_per_pick;
}

Rows Program::rows(Value value) const {
  const ValueInfo& v = values_[value.id];
  return {buffers_[v.buffer].data(),
          v.is_per_pick ? std::ssize(step_.picks) : std::ssize(step_.token_ids),
          round_up(v.width, kBlock)};
}

Value Program::embed_tokens(const Matrix& table) {
  num_embedded_ids_ = table.num_outputs();
  return record(table.num_inputs(), false, {}, [this, &table](Rows output) {
    for_each_row(machine_, output.count,
                 [&](Index row) { table.read_row(step_.token_ids[size_t(row)], output[row]); });
  });
}

Value Program::add_positions(Value input, const Matrix& table, Index offset) {
  require(has_shape(input, table.num_inputs(), false) && offset >= 0,
          "the position table does not fit its input");
  max_positions_ = std::min(max_positions_, table.num_outputs() - offset);
  return record(table.num_inputs(), false, {input}, [=, this, &table](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      table.read_row(places_[size_t(row)].position + offset, output[row]);
      std::transform(output[row], output[row + 1], rows(input)[row], output[row], std::plus{});
    });
  });
}

Value Program::rope_angles(std::vector<float> frequencies, float magnitude) {
  return record(2 * std::ssize(frequencies), false, {}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const float angle = float(places_[size_t(row)].position) * frequencies[i];
        output[row][i] = std::cos(angle) * magnitude;
        output[row][frequencies.size() + i] = std::sin(angle) * magnitude;
      }
    });
  });
}

Value Program::scale(Value input, float factor, std::optional<Value> residual) {
  const Index width = info(input).width;
  const bool is_per_pick = info(input).is_per_pick;
  require(!residual || has_shape(*residual, width, is_per_pick), "the residual does not fit");
  return record(width, is_per_pick, {input, residual}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      std::transform(rows(input)[row], rows(input)[row + 1], output[row],
                     [factor](float value) { return value * factor; });
      if (!residual) return;
      std::transform(output[row], output[row + 1], rows(*residual)[row], output[row], std::plus{});
    });
  });
}

Value Program::norm(Value input, std::vector<float> weight, std::vector<float> bias, float epsilon,
                    bool subtracts_mean) {
  const Index width = info(input).width;
  require(std::ssize(weight) == width && (bias.empty() || std::ssize(bias) == width),
          "the norm does not fit its input");
  weight.resize(size_t(round_up(width, kBlock)));
  if (!bias.empty()) bias.resize(weight.size());
  return record(width, info(input).is_per_pick, {input}, [=, this](Rows output) {
    const NormTask task{weight.data(), bias.empty() ? nullptr : bias.data(), width, epsilon,
                        subtracts_mean};
    for_each_row(machine_, output.count, [&](Index row) {
      machine_.kernels.normalize(task, rows(input)[row], output[row]);
    });
  });
}

Value Program::matmul(Value input, const Matrix& matrix, Activation activation,
                      std::optional<Value> residual) {
  const bool is_per_pick = info(input).is_per_pick;
  require(info(input).width == matrix.num_inputs(), "the matrix does not fit its input");
  require(!residual || has_shape(*residual, matrix.num_outputs(), is_per_pick),
          "the residual does not fit the product");
  return record(matrix.num_outputs(), is_per_pick, {input, residual},
                [=, this, &matrix](Rows output) {
                  matrix.multiply(machine_, matmul_scratch_, rows(input), activation,
                                  residual ? rows(*residual).data : nullptr, output);
                });
}

Value Program::attention(Value qkv, std::optional<Value> angles, AttentionLayer layer) {
  const Index num_heads = layer.num_heads, num_kv_heads = layer.num_kv_heads;
  const Index head_size = layer.head_size;
  layer.num_rotated_pairs = angles ? info(*angles).width / 2 : 0;
  require(num_kv_heads > 0 && num_heads > 0 && num_heads % num_kv_heads == 0 &&
              has_shape(qkv, (num_heads + 2 * num_kv_heads) * head_size, false) &&
              2 * layer.num_rotated_pairs <= head_size && layer.window >= 0,
          "the heads do not fit their input");
  require(layer.alibi_slopes.empty() || std::ssize(layer.alibi_slopes) == num_heads,
          "the slopes do not fit the heads");
  if (!layer.query_norm.empty() || !layer.key_norm.empty()) {
    for (std::vector<float>* norm : {&layer.query_norm, &layer.key_norm}) {
      require(std::ssize(*norm) == head_size, "the norms do not fit the heads");
      norm->resize(size_t(round_up(head_size, kBlock)));
    }
  }
  layer.cache_offset = cache_.add_layer(num_kv_heads, head_size);
  return record(num_heads * head_size, false, {qkv, angles}, [=, this](Rows output) {
    attention_.run(layer, step_, places_, rows(qkv), angles ? rows(*angles) : Rows{}, output);
  });
}

Value Program::mix_experts(Value input, Value logits, ExpertsLayer layer, Value residual) {
  const Index width = info(input).width, num_experts = std::ssize(layer.inputs);
  const bool is_per_pick = info(input).is_per_pick;
  const Routing& routing = layer.routing;
  require(has_shape(logits, num_experts, is_per_pick) && routing.num_chosen > 0 &&
              routing.num_groups > 0 && num_experts % routing.num_groups == 0 &&
              routing.num_chosen <= num_experts / routing.num_groups * routing.num_chosen_groups &&
              (routing.selection_bias.empty() || std::ssize(routing.selection_bias) == num_experts),
          "the routing does not fit the experts");
  const auto fits = [&](const Matrix* first, const Matrix* second) {
    const Index expert_size = layer.inputs[0]->num_outputs();
    return first->num_inputs() == width && first->num_outputs() == expert_size &&
           second->num_inputs() == expert_size && second->num_outputs() == width;
  };
  require(std::ranges::equal(layer.inputs, layer.outputs, fits) &&
              has_shape(residual, width, is_per_pick),
          "the experts do not fit their input");
  return record(width, is_per_pick, {input, logits, residual}, [=, this](Rows output) {
    experts_.run(layer, rows(input), rows(logits), rows(residual), output);
  });
}

Value Program::picked_rows(Value input) {
  require(!info(input).is_per_pick, "the rows are picked already");
  return record(info(input).width, true, {input}, [this, input](Rows output) {
    for (Index i = 0; i < output.count; ++i) {
      std::copy_n(rows(input)[step_.picks[size_t(i)].row], output.stride, output[i]);
    }
  });
}

void Program::sample(Value input, const Matrix& head, float soft_cap) {
  require(!head_ && has_shape(input, head.num_inputs(), true) &&
              head.num_outputs() == num_embedded_ids_,
          "the head does not fit its input or the embeddings");
  values_[input.id].last_reader = values_.size();
  head_input_ = input;
  head_ = &head;
  logit_soft_cap_ = soft_cap;
  assign_buffers();
  for (int thread = 0; thread < machine_.pool.num_threads(); ++thread) {
    samplers_.emplace_back(machine_.kernels, head.num_outputs());
  }
}

// A value takes the first buffer whose last value has no reader left.
void Program::assign_buffers() {
  std::vector<size_t> busy_until;
  for (size_t id = 0; id < values_.size(); ++id) {
    const auto free = std::ranges::find_if(busy_until, [id](size_t reader) { return reader < id; });
    values_[id].buffer = size_t(free - busy_until.begin());
    if (free == busy_until.end()) busy_until.emplace_back();
    busy_until[values_[id].buffer] = values_[id].last_reader;
  }
  buffers_.resize(busy_until.size());
}

void Program::allocate_cache(Index num_pages) {
  require(head_ && page_bytes() > 0 && num_pages > 0, "the cache follows a whole recording");
  cache_.allocate(num_pages);
}

void Program::run(const Step& step, const StepOutput& output) {
  require(head_ && page_bytes() > 0, "the recording has not ended");
  check_step(step, output.max_top, head_->num_outputs(), cache_.num_pages(), max_positions_);
  step_ = step;
  place_rows();
  for (size_t i = 0; i < step.page_copies.size(); i += 2) {
    cache_.copy_page(step.page_copies[i], step.page_copies[i + 1]);
  }
  for (size_t id = 0; id < operations_.size(); ++id) {
    Rows result = rows({id});
    result.data = buffers_[values_[id].buffer].reserve(result.count * result.stride);
    operations_[id](result);
  }
  sample_picks(output);
}

void Program::place_rows() {
  places_.clear();
  for (size_t s = 0; s < step_.first_positions.size(); ++s) {
    for (int32_t i = 0; i < step_.row_starts[s + 1] - step_.row_starts[s]; ++i) {
      places_.push_back(
          {step_.first_positions[s] + i, &step_.page_ids[size_t(step_.page_starts[s])]});
    }
  }
}

void Program::sample_picks(const StepOutput& output) {
  const Rows hidden = rows(head_input_);
  const Index stride = round_up(head_->num_outputs(), kBlock);
  for (Index first = 0; first < hidden.count; first += kMaxLogitRows) {
    const Index count = std::min(kMaxLogitRows, hidden.count - first);
    const Rows logits{logits_.reserve(count * stride), count, stride};
    head_->multiply(machine_, matmul_scratch_, {hidden[first], count, hidden.stride},
                    Activation::none, nullptr, logits);
    machine_.pool.run(count, [&](Index row, int thread) {
      if (logit_soft_cap_ != 0) {
        machine_.kernels.cap_softly(logits[row], stride / kBlock, logit_soft_cap_);
      }
      samplers_[size_t(thread)].run(step_, first + row, logits[row], output);
    });
  }
}

}  // namespace tokenmill
