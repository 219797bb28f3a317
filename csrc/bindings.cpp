// The Python face of the runtime. src/tokenmill/backends/cpu/_native.pyi declares its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kernels/dispatch.h"
#include "runtime/bandwidth.h"
#include "runtime/program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

using Floats = std::vector<float>;
using Matrices = std::vector<const Matrix*>;
template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Ints = Array<const int32_t>;
// Any strides. 16-bit floats arrive as their bits, since DLPack's bf16 is unknown to numpy.
using Tensor = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Thin = nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> as_span(const Array<T>& array) {
  return {array.data(), array.size()};
}

// A tensor that a matrix is packed from. It keeps its arrays alive.
struct Part {
  Part(Tensor floats, Format format) : tensor(floats) {
    const auto item_bytes = Index(tensor.itemsize());
    require(format <= Format::bf16 && item_bytes == (format == Format::f32 ? 4 : 2),
            "a tensor does not have the stated type");
    source = {format,
              static_cast<const std::byte*>(tensor.data()),
              Index(tensor.shape(0)),
              Index(tensor.shape(1)),
              tensor.stride(0) * item_bytes,
              tensor.stride(1) * item_bytes};
  }

  Part(Tensor bytes, const BlockType& type, Index num_columns, Ints order)
      : tensor(bytes), column_order(order) {
    require(tensor.itemsize() == 1 && tensor.stride(1) == 1 && type.num_columns > 0 &&
                Index(tensor.shape(1)) == divide_up(num_columns, type.num_columns) * type.num_bytes,
            "a tensor does not hold whole blocks of the stated type");
    source = {Format::f32,
              static_cast<const std::byte*>(tensor.data()),
              Index(tensor.shape(0)),
              num_columns,
              tensor.stride(0),
              1,
              &type,
              as_span(column_order)};
  }

  Tensor tensor;
  Ints column_order;
  SourceTensor source{};
};

const Matrix& pack(Program& program, const std::vector<Part>& parts, Array<const float> bias,
                   Array<const float> input_sizes, Format format, bool is_gated) {
  std::vector<SourceTensor> sources;
  for (const Part& part : parts) sources.push_back(part.source);
  nb::gil_scoped_release release;
  return program.pack({sources, as_span(bias), as_span(input_sizes), is_gated}, format);
}

// The shapes are those of `LowRank`.
void add_low_rank(Adapter& adapter, const Matrix& matrix, bool is_table, Thin down, Thin up,
                  Index first_output, float scale) {
  const size_t item_bytes = adapter.format() == Format::f32 ? 4 : 2;
  const auto rank = Index(up.shape(1));
  require(down.itemsize() == item_bytes && up.itemsize() == item_bytes &&
              Index(down.shape(0)) == divide_up(rank, kRankGroup) && down.shape(2) == kRankGroup &&
              up.shape(2) == kBlock,
          "the adapter's weights have another layout");
  adapter.add(matrix, is_table,
              {down.data(), up.data(), rank, Index(down.shape(1)), first_output,
               Index(up.shape(0)) * kBlock, scale});
}

// A struct arrives as its fields, in an array of a plain type.
template <class Struct, class Word>
std::span<const Struct> as_structs(const Array<const Word>& words) {
  require(words.nbytes() % sizeof(Struct) == 0, "an array does not hold whole rows");
  return {reinterpret_cast<const Struct*>(words.data()), words.nbytes() / sizeof(Struct)};
}

nb::ndarray<nb::numpy, uint8_t> view_page(const Program& program, Index page) {
  return {program.page(page), {size_t(program.page_bytes())}};
}

nb::ndarray<nb::numpy, float> encode(Program& program, size_t graph, Ints row_starts,
                                     Ints positions, Ints token_ids, Ints token_types,
                                     const std::vector<Array<const float>>& rows,
                                     Ints segment_starts, Ints num_unpooled) {
  PackedBatch batch{as_span(row_starts),  as_span(positions),      as_span(token_ids),
                    as_span(token_types), as_span(segment_starts), as_span(num_unpooled)};
  for (const Array<const float>& each : rows) batch.rows.push_back(as_span(each));
  const auto [result, width] = [&] {
    nb::gil_scoped_release release;
    return program.encode(graph, batch);
  }();
  return {result.data, {size_t(result.count), size_t(width)}, {}, {result.stride, 1}};
}

// The arguments with which both ways of sampling end.
struct Sampling {
  Sampling(Ints generated, Array<const uint64_t> rows, Ints listed_ids, Array<const uint32_t> masks,
           Array<int32_t> token_ids, Array<float> logprobs, Array<int32_t> ranks,
           Array<int32_t> top_ids, Array<float> top_logprobs)
      : batch{as_structs<GeneratedToken>(generated), as_structs<SampleRow>(rows),
              as_span(listed_ids), as_span(masks)} {
    const size_t count = batch.rows.size();
    require(token_ids.size() == count && logprobs.size() == count && ranks.size() == count &&
                top_ids.ndim() == 2 && top_ids.shape(0) == count &&
                top_logprobs.size() == top_ids.size(),
            "the outputs need one row per sample");
    output = {token_ids.data(), logprobs.data(),     ranks.data(),
              top_ids.data(),   top_logprobs.data(), Index(top_ids.shape(1))};
  }

  SamplingBatch batch;
  StepOutput output{};
};

template <class... Arrays>
struct SamplingCalls {
  static void run_program(Program& program, size_t graph, Ints token_ids, Ints row_starts,
                          Ints first_positions, Ints slots, Ints page_writes, Ints page_copies,
                          Ints state_pages, Ints num_kept_rows, Ints saved_rows, Ints image_rows,
                          Array<const float> features, BatchSampler& sampler, Arrays... arrays) {
    require(state_pages.ndim() == 2, "each state needs a row of pages");
    const ForwardBatch forward{
        as_span(token_ids),
        as_span(row_starts),
        as_span(first_positions),
        as_span(slots),
        as_structs<PageWrite>(page_writes),
        as_structs<PageCopy>(page_copies),
        {as_span(state_pages), Index(state_pages.shape(1)), as_span(num_kept_rows),
         as_span(saved_rows)},
        {as_structs<ImageRow>(image_rows), as_span(features), Index(features.shape(1))}};
    const Sampling sampling(arrays...);
    nb::gil_scoped_release release;
    program.run(graph, forward, sampler, sampling.batch, sampling.output);
  }

  static void run_sampler(BatchSampler& sampler, Array<const float> logits, Arrays... arrays) {
    const Sampling sampling(arrays...);
    nb::gil_scoped_release release;
    sampler.run_all(as_span(logits), sampling.batch, sampling.output);
  }
};
using Calls =
    SamplingCalls<Ints, Array<const uint64_t>, Ints, Array<const uint32_t>, Array<int32_t>,
                  Array<float>, Array<int32_t>, Array<int32_t>, Array<float>>;

}  // namespace

NB_MODULE(_native, module) {
  // A model may still be open when the interpreter exits.
  nb::set_leak_warnings(false);

  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("BLOCK") = kBlock;
  module.attr("RANK_GROUP") = kRankGroup;
  module.def("usable_kernel_sets", usable_kernel_sets);
  module.def("measure_read_bandwidth", measure_read_bandwidth,
             nb::call_guard<nb::gil_scoped_release>());

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("float16", Format::f16)
      .value("bfloat16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4);
  nb::enum_<Number>(module, "Number")
      .value("none", Number::none)
      .value("integer", Number::integer)
      .value("float32", Number::f32)
      .value("float16", Number::f16)
      .value("bfloat16", Number::bf16)
      .value("e4m3", Number::e4m3)
      .value("e8m0", Number::e8m0);
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("float32", CacheFormat::f32)
      .value("int16", CacheFormat::int16)
      .value("int8", CacheFormat::int8);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("quick_gelu", Activation::quick_gelu)
      .value("clamped_swiglu", Activation::clamped_swiglu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("tanh", Activation::tanh);
  nb::enum_<Input>(module, "Input")
      .value("token_ids", Input::token_ids)
      .value("positions", Input::positions)
      .value("token_types", Input::token_types);
  nb::enum_<Pooling>(module, "Pooling")
      .value("first", Pooling::first)
      .value("last", Pooling::last)
      .value("max", Pooling::max)
      .value("mean", Pooling::mean)
      .value("mean_sqrt_len", Pooling::mean_sqrt_len)
      .value("weighted_mean", Pooling::weighted_mean);
  nb::class_<SelfAttentionLayer>(module, "SelfAttentionLayer")
      .def(nb::init<Index, Index, Index, float, Index, bool, bool, bool, Floats, Floats, float,
                    Floats>(),
           "num_heads"_a, "num_kv_heads"_a, "head_size"_a, "scale"_a, "reach"_a, "is_causal"_a,
           "is_segmented"_a, "has_adjacent_pairs"_a, "query_norm"_a, "key_norm"_a, "norm_epsilon"_a,
           "bias"_a);

  nb::class_<CachePlace>(module, "CachePlace").def(nb::init<Index, Index>());
  nb::class_<AttentionLayer>(module, "AttentionLayer")
      .def(nb::init<Index, Index, Index, float, Index, float, Floats, Index, bool, Floats, Floats,
                    float, CachePlace, Index, Floats, bool, Index, bool, bool, float, Index>(),
           "num_heads"_a, "num_kv_heads"_a, "head_size"_a, "scale"_a, "window"_a, "soft_cap"_a,
           "alibi_slopes"_a, "log_scaling_start"_a, "has_adjacent_pairs"_a, "query_norm"_a,
           "key_norm"_a, "norm_epsilon"_a, "cache_place"_a, "value_size"_a = 0,
           "sinks"_a = Floats{}, "values_are_keys"_a = false, "rope_offset"_a = 0,
           "is_cache_shared"_a = false, "sees_ahead"_a = false, "query_scaling_beta"_a = 0,
           "query_scaling_period"_a = 0);
  nb::class_<RouterConfig>(module, "RouterConfig")
      .def(nb::init<Index, bool, bool, float, Index, Index, Floats, Floats>(), "num_chosen"_a,
           "is_sigmoid"_a, "is_normalized"_a, "scale"_a, "num_groups"_a, "num_chosen_groups"_a,
           "selection_bias"_a, "expert_scales"_a);
  nb::class_<ExpertsLayer>(module, "ExpertsLayer")
      .def(nb::init<RouterConfig, Matrices, Matrices, Activation>());

  nb::class_<BlockField>(module, "BlockField")
      .def(nb::init<Number, std::vector<std::vector<int>>, uint32_t, float>());
  nb::class_<BlockType>(module, "BlockType")
      .def(nb::init<Index, Index, BlockField, Floats, BlockField, BlockField, BlockField,
                    BlockField>());
  nb::class_<Part>(module, "Part")
      .def(nb::init<Tensor, Format>())
      .def(nb::init<Tensor, const BlockType&, Index, Ints>(), nb::keep_alive<1, 3>());
  nb::class_<ConvLayer>(module, "ConvLayer")
      .def(nb::init<Index, Floats, Floats, Index>(), "num_channels"_a, "taps"_a, "bias"_a,
           "state_offset"_a);
  nb::class_<ScanLayer>(module, "ScanLayer")
      .def(nb::init<ConvLayer, bool, Index, Index, Index, Index, Index, std::vector<Index>, Floats,
                    Floats, Floats, float, float, Floats, Index, float, Index>(),
           "conv"_a, "is_delta"_a, "key_size"_a, "value_size"_a, "query_start"_a, "key_start"_a,
           "value_start"_a, "key_heads"_a, "rates"_a, "step_bias"_a, "skip"_a, "min_step"_a,
           "max_step"_a, "norm"_a, "norm_width"_a, "epsilon"_a, "state_offset"_a);

  nb::class_<Value>(module, "Value");
  nb::class_<Matrix>(module, "Matrix").def_prop_ro("num_bytes", &Matrix::num_bytes);
  nb::class_<Adapter>(module, "Adapter").def(nb::init<Format>()).def("add", add_low_rank);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::string&, int, CacheFormat>())
      .def("pack", pack, nb::rv_policy::reference_internal)
      .def("embed", &Program::embed, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "embed_mapped",
          [](Program& self, const Part& table) { return self.embed_mapped(table.source); },
          nb::keep_alive<1, 2>())
      .def("rope_angles", &Program::rope_angles)
      .def("scale", &Program::scale, nb::arg(), nb::arg(), nb::arg().none())
      .def("multiply", &Program::multiply, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("slice", &Program::slice)
      .def("concat", &Program::concat)
      .def("normalize", &Program::normalize)
      .def("matmul", &Program::matmul, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("matmul_heads", &Program::matmul_heads)
      .def("paged_attention", &Program::paged_attention, nb::arg(), nb::arg().none(), nb::arg())
      .def("mix_experts", &Program::mix_experts, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("select", &Program::select)
      .def("scan", &Program::scan)
      .def("gated_convolution", &Program::gated_convolution)
      .def("insert_features", &Program::insert_features)
      .def("clamp", &Program::clamp)
      .def("sampled_rows", &Program::sampled_rows)
      .def("logits", &Program::logits)
      .def("input_rows", &Program::input_rows)
      .def("self_attend", &Program::self_attend, nb::arg(), nb::arg().none(), nb::arg())
      .def("attend_long", &Program::attend_long, nb::arg(), nb::arg().none(), nb::arg())
      .def("pool", &Program::pool)
      .def("output_rows", &Program::output_rows)
      .def("encode", encode, nb::rv_policy::reference_internal)
      .def_prop_ro("page_bytes", &Program::page_bytes)
      .def("page", view_page, nb::rv_policy::reference_internal)
      .def("allocate_cache", &Program::allocate_cache)
      .def("save_hidden", &Program::save_hidden)
      .def("load_hidden", &Program::load_hidden)
      .def("use_hidden_rows", [](Program& self, Ints rows) { self.use_hidden_rows(as_span(rows)); })
      .def("use_adapters", &Program::use_adapters)
      .def("run", Calls::run_program);
  nb::class_<BatchSampler>(module, "BatchSampler")
      .def(nb::init<const std::string&, int, Index, Index>())
      .def("reset_slot",
           [](BatchSampler& self, Index slot, Ints bias_ids, Array<const float> bias_values,
              Ints prompt_ids) {
             self.reset_slot(slot, as_span(bias_ids), as_span(bias_values), as_span(prompt_ids));
           })
      .def("run", Calls::run_sampler);
}

}  // namespace tokenmill
