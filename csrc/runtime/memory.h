// Memory that is reserved at once and becomes resident only where it is touched.
#pragma once

#include <memory>
#include <vector>

#include "kernels/kernel_set.h"

namespace tokenmill {

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

// Zeroed, page-aligned memory, in huge pages where the system has them. Throws std::bad_alloc.
class Region {
 public:
  Region() = default;
  explicit Region(Index num_bytes);

  std::byte* data() const { return data_.get(); }
  Index num_bytes() const { return data_ ? data_.get_deleter().num_bytes : 0; }

 private:
  struct Release {
    Index num_bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Release> data_;
};

// Hands out pieces of large regions, so that small matrices share huge pages. Frees all at once.
class Arena {
 public:
  std::byte* allocate(Index num_bytes);

 private:
  std::vector<Region> regions_;
  Index used_bytes_ = 0;  // of the last region
};

// A buffer whose contents need not outlive a call to `reserve`.
template <class T>
class Scratch {
 public:
  T* reserve(Index count) {
    const Index num_bytes = count * Index{sizeof(T)};
    if (num_bytes > region_.num_bytes()) region_ = Region(num_bytes + num_bytes / 2);
    return data();
  }
  T* data() const { return reinterpret_cast<T*>(region_.data()); }

 private:
  Region region_;
};

}  // namespace tokenmill
