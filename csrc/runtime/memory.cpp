#include "runtime/memory.h"

#include <algorithm>
#include <new>

// Without POSIX mappings, and under AddressSanitizer so that it sees the bounds, use the heap.
#if __has_include(<sys/mman.h>) && !defined(__SANITIZE_ADDRESS__)
#define TOKENMILL_MAP_MEMORY
#include <sys/mman.h>
#endif

namespace tokenmill {
namespace {

constexpr Index kAlignmentBytes = 64;

#if defined(TOKENMILL_MAP_MEMORY)

constexpr Index kArenaRegionBytes = Index{256} << 20;

std::byte* acquire(size_t num_bytes) {
  int flags = MAP_PRIVATE | MAP_ANON;
#if defined(MAP_NORESERVE)
  flags |= MAP_NORESERVE;  // or a few mostly untouched caches would make Linux refuse to fork
#endif
  void* data = mmap(nullptr, num_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(data, num_bytes, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(data);
}

void release(std::byte* data, size_t num_bytes) { munmap(data, num_bytes); }

#else

constexpr Index kArenaRegionBytes = 0;

std::byte* acquire(size_t num_bytes) {
  void* data = operator new(num_bytes, std::align_val_t{kAlignmentBytes});
  return std::fill_n(static_cast<std::byte*>(data), num_bytes, std::byte{}) - num_bytes;
}

void release(std::byte* data, size_t) { operator delete(data, std::align_val_t{kAlignmentBytes}); }

#endif

}  // namespace

Region::Region(Index num_bytes) : data_(acquire(size_t(num_bytes)), Release{num_bytes}) {}

void Region::Release::operator()(std::byte* data) const { release(data, size_t(num_bytes)); }

std::byte* Arena::allocate(Index num_bytes) {
  num_bytes = round_up(num_bytes, kAlignmentBytes);
  if (regions_.empty() || used_bytes_ + num_bytes > regions_.back().num_bytes()) {
    regions_.emplace_back(std::max(num_bytes, kArenaRegionBytes));
    used_bytes_ = 0;
  }
  used_bytes_ += num_bytes;
  return regions_.back().data() + used_bytes_ - num_bytes;
}

}  // namespace tokenmill
