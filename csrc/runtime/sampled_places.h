// A step's sampled rows as a batch of their own, for layers that attend with those rows only.
#pragma once

#include <vector>

#include "runtime/attention.h"

namespace tokenmill {

class SampledPlaces {
 public:
  // Each run of consecutive positions passes for a sequence.
  void pick(std::span<const RowPlace> all, std::span<const SampleRow> samples) {
    places_.clear();
    for (auto* list : {&row_starts_, &first_positions_, &slots_}) list->clear();
    for (const SampleRow& sample : samples) {
      const RowPlace& place = all[size_t(sample.row)];
      if (places_.empty() || place.slot != places_.back().slot ||
          place.position != places_.back().position + 1) {
        row_starts_.push_back(int32_t(places_.size()));
        first_positions_.push_back(place.position);
        slots_.push_back(place.slot);
      }
      places_.push_back(place);
    }
    row_starts_.push_back(int32_t(places_.size()));
  }

  ForwardBatch batch() const {
    return {.row_starts = row_starts_, .first_positions = first_positions_, .slots = slots_};
  }
  const std::vector<RowPlace>& places() const { return places_; }

 private:
  std::vector<RowPlace> places_;
  std::vector<int32_t> row_starts_, first_positions_, slots_;
};

}  // namespace tokenmill
