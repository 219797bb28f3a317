#include "runtime/program.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/dispatch.h"
#include "runtime/mapped_table.h"

namespace tokenmill {
namespace {

// Logits exist for this many rows at a time, however long a prompt is scored.
constexpr Index kMaxLogitRows = 8 * kTileRows;

}  // namespace

Program::Program(const std::string& kernel_set, int num_threads, CacheFormat cache_format)
    : machine_{find_kernel_set(kernel_set), ThreadPool(std::max(num_threads, 1))},
      cache_(cache_format),
      attention_(machine_, cache_),
      experts_(machine_) {}

const Matrix& Program::pack(const MatrixSource& source, Format format) {
  return matrices_.emplace_back(machine_, arena_, source, format);
}

Value Program::record(Index width, bool is_sampled,
                      std::initializer_list<std::optional<Value>> inputs, Operation operation) {
  const size_t id = values_.size();
  for (const std::optional<Value>& input : inputs) {
    if (!input) continue;
    require(input->id >= recording_.first, "a value belongs to another graph");
    values_.at(input->id).last_reader = id;
  }
  values_.push_back({width, is_sampled, id});
  operations_.push_back(std::move(operation));
  return {id};
}

bool Program::has_shape(Value value, Index width, bool is_sampled) const {
  return info(value).width == width && info(value).is_sampled == is_sampled;
}

Rows Program::rows(Value value) const {
  const ValueInfo& v = values_[value.id];
  return {buffers_[v.buffer].data(), v.is_sampled ? num_sampled_rows_ : std::ssize(places_),
          round_up(v.width, kBlock)};
}

Value Program::embed(Input ids, const Matrix& table, Index offset, std::optional<Value> residual) {
  require(offset >= 0 && (!residual || has_shape(*residual, table.num_inputs(), false)),
          "the table does not fit its residual");
  Index& num_ids = recording_.num_ids[int(ids)];
  num_ids = std::min(num_ids, table.num_outputs() - offset);
  return record(table.num_inputs(), false, {residual}, [=, this, &table](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      const auto at = size_t(row);
      const Ids listed = ids == Input::token_ids ? forward_.token_ids : packed_.token_types;
      const Index id = ids == Input::positions ? places_[at].position : listed[at];
      table.read_row(id + offset, output[row]);
      if (!residual) return;
      std::transform(output[row], output[row + 1], rows(*residual)[row], output[row], std::plus{});
    });
    adapter_runner_.add_to_embeddings(table, forward_.token_ids, row_adapters_[false], output);
  });
}

Value Program::embed_mapped(const SourceTensor& table) {
  Index& num_ids = recording_.num_ids[int(Input::token_ids)];
  num_ids = std::min(num_ids, table.num_rows);
  const auto mapped = std::make_shared<MappedTable>(machine_.kernels, table);
  return record(table.num_columns, false, {}, [this, mapped](Rows output) {
    mapped->look_up(machine_, forward_.token_ids, output);
  });
}

Value Program::rope_angles(std::vector<float> frequencies, float magnitude, std::vector<int> axes) {
  axes.resize(frequencies.size());
  require(all_below(axes, 3), "a pair has no such axis");
  return record(2 * std::ssize(frequencies), false, {}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      const ImageRow image = forward_.images.of(row);
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const Index position = Index{places_[size_t(row)].position} + image.rope_offsets[axes[i]];
        const float angle = float(position) * frequencies[i];
        output[row][i] = std::cos(angle) * magnitude;
        output[row][frequencies.size() + i] = std::sin(angle) * magnitude;
      }
    });
  });
}

Value Program::matmul(Value input, const Matrix& matrix, Activation activation,
                      std::optional<Value> residual) {
  const bool is_sampled = info(input).is_sampled;
  require(info(input).width == matrix.num_inputs(), "the matrix does not fit its input");
  require(!residual || has_shape(*residual, matrix.num_outputs(), is_sampled),
          "the residual does not fit the product");
  return record(
      matrix.num_outputs(), is_sampled, {input, residual}, [=, this, &matrix](Rows output) {
        const float* added = residual ? rows(*residual).data : nullptr;
        run_product({&matrix, rows(input), added, output}, activation, row_adapters_[is_sampled]);
      });
}

void Program::run_product(Product product, Activation activation, RowAdapters adapters) {
  adapter_runner_.set_addends({&product, 1}, adapters);
  Matrix::multiply_all(machine_, matmul_scratch_, {&product, 1}, activation);
}

Value Program::paged_attention(Value qkv, std::optional<Value> angles, AttentionLayer layer) {
  layer.num_rotated_pairs = angles ? info(*angles).width / 2 : 0;
  layer.complete();
  const bool is_sampled = info(qkv).is_sampled;  // only a layer that stores nothing can skip rows
  require(has_shape(qkv, layer.input_width(), is_sampled && layer.is_cache_shared) &&
              (!angles || info(*angles).is_sampled == is_sampled),
          "the heads do not fit their input");
  cache_.add_layer(layer.cache_place, layer.cache_shape());
  return record(layer.output_width(), is_sampled, {qkv, angles}, [=, this](Rows output) {
    attention_.run(layer, is_sampled ? sampled_.batch() : forward_,
                   is_sampled ? sampled_.places() : places_, rows(qkv),
                   angles ? rows(*angles) : Rows{}, output);
  });
}

Value Program::mix_experts(Value input, Value logits, ExpertsLayer layer,
                           std::optional<Value> residual) {
  const Index width = info(input).width, num_experts = std::ssize(layer.inputs);
  const bool is_sampled = info(input).is_sampled;
  const RouterConfig& routing = layer.routing;
  require(
      has_shape(logits, num_experts, is_sampled) && routing.num_chosen > 0 &&
          routing.num_groups > 0 && num_experts % routing.num_groups == 0 &&
          routing.num_chosen <= num_experts / routing.num_groups * routing.num_chosen_groups &&
          (routing.selection_bias.empty() || std::ssize(routing.selection_bias) == num_experts) &&
          (routing.expert_scales.empty() || std::ssize(routing.expert_scales) == num_experts),
      "the routing does not fit the experts");
  const auto fits = [&](const Matrix* first, const Matrix* second) {
    const Index expert_size = layer.inputs[0]->num_outputs();
    return first->num_inputs() == width && first->num_outputs() == expert_size &&
           second->num_inputs() == expert_size && second->num_outputs() == width;
  };
  require(std::ranges::equal(layer.inputs, layer.outputs, fits) &&
              (!residual || has_shape(*residual, width, is_sampled)),
          "the experts do not fit their input");
  return record(width, is_sampled, {input, logits, residual}, [=, this](Rows output) {
    experts_.run(layer, rows(input), rows(logits), residual ? rows(*residual) : Rows{}, output,
                 row_adapters_[is_sampled]);
  });
}

Value Program::scan(Value projected, Value steps, ScanLayer layer) {
  layer.check();
  require(!info(projected).is_sampled &&
              info(projected).width >= layer.value_width() + layer.conv.num_channels &&
              has_shape(steps, (layer.is_delta ? 2 : 1) * layer.num_heads(), false),
          "the scan does not fit its input");
  recurrence_.add_state(std::max(layer.conv.state_end(), layer.state_end()));
  recording_.is_recurrent = true;
  return record(layer.value_width(), false, {projected, steps}, [=, this](Rows output) {
    recurrence_.scan(layer, rows(projected), rows(steps), output);
  });
}

Value Program::gated_convolution(Value projected, ConvLayer layer) {
  layer.check();
  require(has_shape(projected, 3 * layer.num_channels, false), "the taps do not fit their input");
  recurrence_.add_state(layer.state_end());
  recording_.is_recurrent = true;
  return record(layer.num_channels, false, {projected}, [=, this](Rows output) {
    recurrence_.gated_convolution(layer, rows(projected), output);
  });
}

Value Program::sampled_rows(Value input) {
  require(!info(input).is_sampled, "the rows are sampled already");
  return record(info(input).width, true, {input}, [this, input](Rows output) {
    for (Index i = 0; i < output.count; ++i) {
      std::copy_n(rows(input)[sampling_.rows[size_t(i)].row], output.stride, output[i]);
    }
  });
}

size_t Program::logits(Value input, const Matrix& head, float soft_cap) {
  require(input.id >= recording_.first && has_shape(input, head.num_inputs(), true),
          "the head does not fit its input");
  recording_.head = &head;
  recording_.soft_cap = soft_cap;
  return end_graph(input);
}

size_t Program::end_graph(Value output) {
  // Past the graph's last operation, so that none of them takes its buffer.
  values_[output.id].last_reader = recording_.end = values_.size();
  recording_.hidden = output;
  graphs_.push_back(std::exchange(recording_, {.first = values_.size()}));
  assign_buffers();
  return graphs_.size() - 1;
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

void Program::run(size_t number, const ForwardBatch& forward, BatchSampler& sampler,
                  const SamplingBatch& sampling, const StepOutput& output) {
  const Graph& graph = graphs_.at(number);
  require(graph.head && sampler.vocab_size() == graph.head->num_outputs() &&
              sampler.num_threads() >= machine_.pool.num_threads(),
          "the sampler does not fit the graph");
  forward_ = forward;
  sampling_ = sampling;
  num_sampled_rows_ = std::ssize(sampling.rows);
  place_rows(graph);
  place_adapters();
  if (graph.is_recurrent) recurrence_.begin(forward);
  sampled_.pick(places_, sampling.rows);
  cache_.update(forward);
  sampler.begin(sampling, output.max_top);
  run_operations(graph);
  sample(graph, sampler, output);
}

void Program::run_operations(const Graph& graph) {
  for (size_t id = graph.first; id < graph.end; ++id) {
    Rows result = rows({id});
    result.data = buffers_[values_[id].buffer].reserve(result.count * result.stride);
    operations_[id](result);
  }
}

void Program::place_rows(const Graph& graph) {
  const Ids starts = forward_.row_starts, slots = forward_.slots;
  const Index num_rows = std::ssize(forward_.token_ids);
  const Index max_positions = std::min(cache_.max_tokens(), graph.num_ids[int(Input::positions)]);
  require(all_below(forward_.token_ids, graph.num_ids[int(Input::token_ids)]),
          "a token id is outside the vocabulary");
  require(starts.size() == slots.size() + 1 && forward_.first_positions.size() == slots.size() &&
              starts.front() == 0 && starts.back() == num_rows && std::ranges::is_sorted(starts),
          "the sequences do not partition the rows");
  require(all_below(slots, cache_.num_slots()), "a slot is outside the page tables");
  for (const SampleRow& sample : sampling_.rows) {
    require(is_below(sample.row, num_rows), "a sample points outside the step");
  }
  const ImageRows& images = forward_.images;
  require(images.rows.empty() || std::ssize(images.rows) == num_rows, "the images lack rows");
  places_.clear();
  for (size_t s = 0; s < slots.size(); ++s) {
    const Index first = forward_.first_positions[s], end = first + starts[s + 1] - starts[s];
    require(is_range(first, end, max_positions), "a position is outside the context");
    for (Index position = first; position < end; ++position) {
      const ImageRow image = images.of(std::ssize(places_));
      require(is_below(image.num_ahead, end - position) &&
                  (image.feature + Index{1}) * images.width <= std::ssize(images.features),
              "an image's row points outside the step");
      places_.push_back({int32_t(position), slots[s], image.num_ahead});
    }
  }
}

void Program::place_adapters() {
  auto& [of_tokens, of_samples] = row_adapters_;
  of_tokens.clear();
  of_samples.clear();
  if (adapters_.empty()) return;
  require(adapters_.size() == forward_.slots.size(), "each sequence needs an adapter or null");
  for (size_t s = 0; s < adapters_.size(); ++s) {
    of_tokens.resize(size_t(forward_.row_starts[s + 1]), adapters_[s]);
  }
  for (const SampleRow& sample : sampling_.rows)
    of_samples.push_back(of_tokens[size_t(sample.row)]);
}

void Program::sample(const Graph& graph, BatchSampler& sampler, const StepOutput& output) {
  const Rows hidden = rows(graph.hidden);
  const Index stride = round_up(graph.head->num_outputs(), kBlock);
  for (Index first = 0; first < hidden.count; first += kMaxLogitRows) {
    const Index count = std::min(kMaxLogitRows, hidden.count - first);
    const Rows logits{logits_.reserve(count * stride), count, stride};
    run_product({graph.head, {hidden[first], count, hidden.stride}, nullptr, logits},
                Activation::none, rows_of(row_adapters_[true], first, count));
    machine_.pool.run(count, [&](Index row, int thread) {
      if (graph.soft_cap != 0) {
        machine_.kernels.cap_softly(logits[row], stride / kBlock, graph.soft_cap);
      }
      sampler.run(sampling_, first + row, logits[row], output, thread);
    });
  }
}

}  // namespace tokenmill
