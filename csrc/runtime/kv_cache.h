// The pages that hold the layers' keys and values, and each slot's tables of them.
#pragma once

#include <cstring>

#include "runtime/machine.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace tokenmill {

// Where a layer's keys and values are: in the pages of which group, and as which of its layers.
// The layers of a group have equal heads.
struct CachePlace {
  Index group = 0, index = 0;
};

struct CacheShape {
  Index num_heads, key_size, value_size;
  bool values_are_keys = false;

  Index key_width() const { return round_up(key_size, 16); }
  // Values that are keys take in whole blocks, which the kernels may have rotated.
  Index value_width() const {
    return values_are_keys ? std::min(round_up(value_size, kBlock), key_width())
                           : round_up(value_size, 16);
  }
};

// A page is contiguous, [layer][KV head], so resident memory follows the pages in use.
class KvCache {
 public:
  explicit KvCache(CacheFormat format) : format_(format) {}

  CacheFormat format() const { return format_; }
  Index page_bytes() const { return page_bytes_; }
  Index num_pages() const { return num_pages_; }
  std::byte* page(Index id) const { return pages_.data() + id * page_bytes_; }
  Index num_slots() const { return num_slots_; }
  Index max_tokens() const { return table_pages_ * kPageTokens; }

  void add_layer(CachePlace place, const CacheShape& shape) {
    require(!num_pages_ && place.group >= 0 && place.index >= 0, "the layer cannot be cached");
    num_groups_ = std::max(num_groups_, place.group + 1);
    // With an even number of heads, a head's pages can share a few cache sets. So the page is
    // padded by one head, or by a thirty-second of its size if that is less.
    const Index num_heads = (place.index + 1) * shape.num_heads;
    const Index used_bytes = num_heads * head_bytes(shape);
    const Index padding_bytes = std::min(head_bytes(shape), round_up(used_bytes / 32, 64));
    page_bytes_ = std::max(page_bytes_, used_bytes + (num_heads % 2 ? 0 : padding_bytes));
  }

  // The page tables start as zeros.
  void allocate(Index num_pages, Index num_slots, Index max_tokens) {
    require(page_bytes_ > 0 && num_pages > 0 && num_slots > 0 && max_tokens > 0,
            "the cache would be empty");
    const Index table_pages = divide_up(max_tokens, kPageTokens);
    pages_ = Region(num_pages * page_bytes_);
    tables_ = Region(num_slots * num_groups_ * table_pages * Index{sizeof(int32_t)});
    num_pages_ = num_pages;
    num_slots_ = num_slots;
    table_pages_ = table_pages;
  }

  // Writes to the page tables and copies pages.
  void update(const ForwardBatch& batch) {
    for (const auto [slot, group, index, page] : batch.page_writes) {
      require(is_below(slot, num_slots_) && is_below(group, num_groups_) &&
                  is_below(index, table_pages_) && is_below(page, num_pages_),
              "a page write is outside the tables or the cache");
      table(slot, group)[index] = page;
    }
    for (const auto [source, target] : batch.page_copies) {
      require(is_below(source, num_pages_) && is_below(target, num_pages_),
              "a page copy is outside the cache");
      std::memmove(pages_.data() + target * page_bytes_, pages_.data() + source * page_bytes_,
                   size_t(page_bytes_));
    }
  }

  HeadCache head(CachePlace place, const CacheShape& shape, Index slot, Index kv_head) const {
    return {pages_.data() + (place.index * shape.num_heads + kv_head) * head_bytes(shape),
            page_bytes_,
            table(slot, place.group),
            shape.key_size,
            shape.value_size,
            shape.key_width(),
            shape.value_width(),
            shape.values_are_keys};
  }

 private:
  // For each token: two scales, the key and the value.
  Index head_bytes(const CacheShape& shape) const {
    const Index width = shape.key_width() + (shape.values_are_keys ? 0 : shape.value_width());
    const Index code_bytes = format_ == CacheFormat::f32     ? 4
                             : format_ == CacheFormat::int16 ? 2
                                                             : 1;
    return kPageTokens * (2 * Index{sizeof(float)} + width * code_bytes);
  }

  int32_t* table(Index slot, Index group) const {
    return reinterpret_cast<int32_t*>(tables_.data()) + (slot * num_groups_ + group) * table_pages_;
  }

  CacheFormat format_;
  Index page_bytes_ = 0, num_pages_ = 0, num_slots_ = 0, num_groups_ = 0, table_pages_ = 0;
  Region pages_;
  Region tables_;  // [slot][group][table_pages_] of int32_t
};

}  // namespace tokenmill
