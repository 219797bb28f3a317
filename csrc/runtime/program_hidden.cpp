// The part of Program that carries hidden states from one pass to a multi-token-prediction layer.
#include <algorithm>

#include "runtime/program.h"

namespace tokenmill {

Value Program::save_hidden(Value input, bool is_draft) {
  return record(info(input).width, info(input).is_sampled, {input}, [=, this](Rows output) {
    const Index size = output.count * output.stride;
    SavedRows& saved = saved_hidden_[is_draft];
    saved.rows = {saved.memory.reserve(size), output.count, output.stride};
    std::copy_n(rows(input).data, size, saved.rows.data);
    std::copy_n(rows(input).data, size, output.data);
  });
}

Value Program::load_hidden(Index width) {
  return record(width, false, {}, [this](Rows output) {
    require(std::ssize(hidden_rows_) == output.count, "each row needs a hidden state");
    for (Index row = 0; row < output.count; ++row) {
      const int32_t id = hidden_rows_[size_t(row)], source = id < 0 ? ~id : id;
      const Rows& saved = saved_hidden_[id < 0].rows;
      require(source < saved.count && saved.stride == output.stride, "no such row was saved");
      std::copy_n(saved[source], output.stride, output[row]);
    }
  });
}

}  // namespace tokenmill
