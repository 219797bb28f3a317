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

// A page is contiguous, [layer][KV head], so resident memory follows the pages in use.
class KvCache {
 public:
  explicit KvCache(Format format) : format_(format) {}

  Format format() const { return format_; }
  Index page_bytes() const { return page_bytes_; }
  Index num_pages() const { return num_pages_; }
  std::byte* page(Index id) const { return pages_.data() + id * page_bytes_; }
  Index num_slots() const { return num_slots_; }
  Index max_tokens() const { return table_pages_ * kPageTokens; }

  void add_layer(CachePlace place, Index num_kv_heads, Index head_size) {
    require(!num_pages_ && place.group >= 0 && place.index >= 0, "the layer cannot be cached");
    num_groups_ = std::max(num_groups_, place.group + 1);
    // With an even number of heads, a head's pages can share a few cache sets. So the page is
    // padded by one head, or by a thirty-second of its size if that is less.
    const Index num_heads = (place.index + 1) * num_kv_heads;
    const Index used_bytes = num_heads * head_bytes(head_size);
    const Index padding_bytes = std::min(head_bytes(head_size), round_up(used_bytes / 32, 64));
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

  HeadCache head(CachePlace place, Index slot, Index kv_head, Index num_kv_heads,
                 Index head_size) const {
    return {pages_.data() + (place.index * num_kv_heads + kv_head) * head_bytes(head_size),
            page_bytes_, table(slot, place.group), head_size, padded(head_size)};
  }

  // Rows of values are whole vectors in every kernel set.
  static Index padded(Index head_size) { return round_up(head_size, 16); }

 private:
  Index head_bytes(Index head_size) const {
    return (head_size + padded(head_size)) * kPageTokens * (format_ == Format::f32 ? 4 : 2);
  }

  int32_t* table(Index slot, Index group) const {
    return reinterpret_cast<int32_t*>(tables_.data()) + (slot * num_groups_ + group) * table_pages_;
  }

  Format format_;
  Index page_bytes_ = 0, num_pages_ = 0, num_slots_ = 0, num_groups_ = 0, table_pages_ = 0;
  Region pages_;
  Region tables_;  // [slot][group][table_pages_] of int32_t
};

}  // namespace tokenmill
