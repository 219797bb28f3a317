// The part of Program that brings images into a step.
#include <algorithm>

#include "runtime/program.h"

namespace tokenmill {

Value Program::insert_features(Value input, Index start, bool is_added) {
  const Index width = info(input).width;
  const bool is_sampled = info(input).is_sampled;
  return record(width, is_sampled, {input}, [=, this](Rows output) {
    const ImageRows& images = forward_.images;
    require(images.features.empty() || is_range(start, start + width, images.width),
            "the features do not fit the graph");
    for_each_row(machine_, output.count, [&](Index row) {
      std::copy_n(rows(input)[row], output.stride, output[row]);
      const Index own = is_sampled ? sampling_.rows[size_t(row)].row : row;
      const Index index = images.of(own).feature;
      if (index < 0) return;
      const float* features = images.features.data() + index * images.width + start;
      if (is_added) {
        std::transform(features, features + width, output[row], output[row], std::plus{});
      } else {
        std::copy_n(features, width, output[row]);
      }
    });
  });
}

Value Program::clamp(Value input, float lowest, float highest) {
  const Index width = info(input).width;
  return record(width, info(input).is_sampled, {input}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      float* end = std::transform(rows(input)[row], rows(input)[row] + width, output[row],
                                  [=](float x) { return std::min(std::max(x, lowest), highest); });
      std::fill(end, output[row + 1], 0.0f);
    });
  });
}

}  // namespace tokenmill
