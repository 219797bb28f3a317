// The pages that hold every layer's keys and values.
#pragma once

#include <cstring>

#include "runtime/memory.h"

namespace tokenmill {

// A page is contiguous, [layer][KV head][slot], so resident memory follows the pages in use.
class KvCache {
 public:
  explicit KvCache(Format format) : format_(format) {}

  Format format() const { return format_; }
  Index num_pages() const { return region_.num_bytes() / page_bytes(); }

  // An odd number of slots: with an even one, a head's pages can share a few cache sets.
  Index page_bytes() const { return used_bytes_ + (num_slots_ % 2 ? 0 : last_slot_bytes_); }

  // Makes room for one layer in every page, and returns its offset there.
  Index add_layer(Index num_kv_heads, Index head_size) {
    last_slot_bytes_ = slot_bytes(head_size);
    num_slots_ += num_kv_heads;
    used_bytes_ += num_kv_heads * last_slot_bytes_;
    return used_bytes_ - num_kv_heads * last_slot_bytes_;
  }

  void allocate(Index num_pages) { region_ = Region(num_pages * page_bytes()); }

  HeadCache head(Index layer_offset, Index kv_head, Index head_size, const int32_t* pages) const {
    return {region_.data() + layer_offset + kv_head * slot_bytes(head_size), page_bytes(), pages,
            head_size, padded(head_size)};
  }

  void copy_page(Index from, Index to) {
    std::memmove(region_.data() + to * page_bytes(), region_.data() + from * page_bytes(),
                 size_t(used_bytes_));
  }

  // Rows of values are whole vectors in every kernel set.
  static Index padded(Index head_size) { return round_up(head_size, 16); }

 private:
  Index slot_bytes(Index head_size) const {
    return (head_size + padded(head_size)) * kPageTokens * (format_ == Format::f32 ? 4 : 2);
  }

  Format format_;
  Index num_slots_ = 0, used_bytes_ = 0, last_slot_bytes_ = 0;
  Region region_;
};

}  // namespace tokenmill
