#include "runtime/block_type.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/memory.h"

namespace tokenmill {
namespace {

constexpr int kMaxPanelWidth = 64;
constexpr int kMaxWords = 96;  // in a row of a superblock, as stored or packed

int count_bits(const BlockField& field) { return int(field.positions.at(0).size()); }

// How many columns share each of its numbers.
int span_of(const BlockType& type, const BlockField& field) {
  if (field.number == Number::none) return kSuperblock;
  return int(type.num_columns) / int(std::max(field.positions.size(), size_t{1}));
}

bool has_even_levels(const BlockType& type) {
  return std::ranges::adjacent_find(type.levels, [](float a, float b) { return b != a + 1; }) ==
         type.levels.end();
}

}  // namespace

BlockPacker::BlockPacker(const KernelSet& kernels, const BlockType& type)
    : panel_width_(kernels.panel_width),
      block_columns_(type.num_columns),
      block_bytes_(type.num_bytes) {
  require(block_columns_ > 0 && kSuperblock % block_columns_ == 0 &&
              kSuperblock / block_columns_ * block_bytes_ <= 4 * kMaxWords &&
              std::ssize(type.codes.positions) == block_columns_ && count_bits(type.codes) <= 8 &&
              type.levels.size() == size_t{1} << count_bits(type.codes),
          "a block does not fit a superblock, or its codes");
  require(type.minimum_unit.number == Number::none ||
              type.minimum_unit.number == type.scale_unit.number,
          "the units of scales and of minimums need one type");
  choose_kernels(kernels, type);
  int num_bits = 0;
  layout_.scale.unit = place_in_header(type, type.scale_unit, num_bits);
  const bool shares_unit = type.minimum_unit.positions == type.scale_unit.positions &&
                           type.minimum_unit.flip == type.scale_unit.flip;
  layout_.minimum.unit =
      shares_unit ? layout_.scale.unit : place_in_header(type, type.minimum_unit, num_bits);
  if (layout_.scale.unit.number == Number::f16) num_f16_words_ = int(divide_up(num_bits, 32));
  num_bits = int(round_up(num_bits, 32));
  layout_.scale.multiple = place_in_header(type, type.scale_multiple, num_bits);
  layout_.minimum.multiple = place_in_header(type, type.minimum_multiple, num_bits);
  layout_.num_header_words = int(divide_up(num_bits, 32));
  place_codes(type);
}

void BlockPacker::choose_kernels(const KernelSet& kernels, const BlockType& type) {
  const int num_bits = count_bits(type.codes);
  const int span =
      std::min({span_of(type, type.scale_unit), span_of(type, type.scale_multiple),
                span_of(type, type.minimum_unit), span_of(type, type.minimum_multiple)});
  const bool has_halves =
      std::ranges::any_of(type.levels, [](float x) { return x != std::round(x); });
  const bool has_minimums = type.minimum_unit.number != Number::none;
  StoredCodes codes = StoredCodes::e4m3;
  layout_.step = 1;
  if (type.codes.number == Number::e4m3) {
    require(num_bits == 8 && !has_minimums && type.scale_multiple.number == Number::none,
            "FP8 takes a byte, and has only a unit");
  } else if (num_bits > 4 || (num_bits == 4 && span >= 32 && has_even_levels(type))) {
    constexpr StoredCodes kByBits[] = {StoredCodes::bits4, StoredCodes::bits5, StoredCodes::bits6,
                                       StoredCodes::bits8, StoredCodes::bits8};
    codes = kByBits[num_bits - 4];
    layout_.centre = type.levels[type.levels.size() / 2];
    require(num_bits != 7 && has_even_levels(type) && (has_minimums || layout_.centre == 0),
            "wide codes need even levels around zero");
  } else {
    layout_.step = has_halves ? 0.5f : 1;
    const auto [lowest, highest] = std::ranges::minmax(type.levels);
    codes = std::max(-lowest, highest) > 15 * layout_.step ? StoredCodes::large_levels
            : span < 32                                    ? StoredCodes::small_levels_by_16
                                                           : StoredCodes::small_levels;
    std::ranges::transform(type.levels, layout_.levels, [&](float level) {
      return uint8_t(int(level / layout_.step) + kernels.stored[int(codes)].bias);
    });
  }
  kernels_ = &kernels.stored[int(codes)];
  require(span >= kernels_->group_columns, "too few columns share a scale");
}

HeaderField BlockPacker::place_in_header(const BlockType& type, const BlockField& field,
                                         int& next_bit) {
  if (field.number == Number::none) return {};
  const int span = span_of(type, field), num_bits = count_bits(field);
  require(span * std::ssize(field.positions) == block_columns_ && num_bits > 0 &&
              (num_bits <= 8 ||
               (field.number != Number::integer && num_bits % 16 == 0 && num_bits <= 32)),
          "a field does not fit its block");
  HeaderField placed{field.number, span, field.bias, {}};
  for (int item = 0; item < kSuperblock / span; ++item, next_bit += int(round_up(num_bits, 8))) {
    for (int bit = 0; bit < num_bits; ++bit) place_bit(type, field, item, bit, next_bit + bit);
    const int byte = next_bit / 8, in_word = field.number == Number::f16 ? 0 : byte % 4;
    std::fill_n(placed.offsets_bytes + item * span / kMinSpan, span / kMinSpan,
                uint16_t((byte - in_word) * panel_width_ + in_word));
  }
  return placed;
}

void BlockPacker::place_codes(const BlockType& type) {
  const int group = kernels_->group_columns, width = kernels_->code_bits;
  const bool is_e4m3 = type.codes.number == Number::e4m3;
  for (int column = 0; column < kSuperblock; ++column) {
    const int first_word = layout_.num_header_words + column / group * (group * width / 32);
    const int quad = column % group / 4;
    const int byte = is_e4m3 ? column % 2 * 2 + column % 4 / 2 : column % 4;
    for (int bit = 0; bit < count_bits(type.codes); ++bit) {
      const int place = width == 8 ? 32 * quad + bit
                        : bit < 4  ? 32 * (quad / 2) + 4 * (quad % 2) + bit
                                   : 32 * (group / 8) + quad * (width - 4) + bit - 4;
      place_bit(type, type.codes, column, bit, 32 * first_word + 8 * byte + place);
    }
  }
  flips_.resize(size_t(layout_.num_header_words + kSuperblock * width / 32));
  if (width == 8 && !is_e4m3 && kernels_->bias == 0) {  // the dot product takes signed bytes
    for (uint32_t& flip : std::span(flips_).subspan(size_t(layout_.num_header_words))) {
      flip ^= 0x80808080u;
    }
  }
}

// `item` counts through a superblock. Bits that travel the same way share a move.
void BlockPacker::place_bit(const BlockType& type, const BlockField& field, int item, int bit,
                            int place) {
  const int num_items = int(field.positions.size());
  const int position = field.positions[size_t(item % num_items)].at(size_t(bit));
  require(position >= 0 && position < 8 * type.num_bytes && place < 32 * kMaxWords,
          "a bit lies outside its block");
  const int source = item / num_items * 8 * int(type.num_bytes) + position;
  const Move move{place / 32, source / 32, (place - source) & 31, 1u << place % 32};
  flips_.resize(std::max(flips_.size(), size_t(move.to + 1)));
  if (field.flip >> bit & 1) flips_[size_t(move.to)] |= move.mask;
  const auto same = std::find_if(moves_.rbegin(), moves_.rend(), [&](const Move& other) {
    return other.to == move.to && other.from == move.from && other.rotation == move.rotation;
  });
  if (same == moves_.rend()) return moves_.push_back(move);
  same->mask |= move.mask;
}

Index BlockPacker::panel_bytes(Index num_blocks) const {
  const Index header_bytes = 4 * layout_.num_header_words * panel_width_;
  return divide_up(num_blocks * kBlock, kSuperblock) * header_bytes +
         num_blocks * kernels().weight_block_bytes;
}

// Padding is blocks of zero bytes, whose scales are zero.
void BlockPacker::pack_panel(const PanelSource& source, std::byte* panel) const {
  const Index row_bytes = divide_up(source.num_columns, block_columns_) * block_bytes_;
  const Index superblock_bytes = kSuperblock / block_columns_ * block_bytes_;
  const std::byte* end = panel + panel_bytes(divide_up(source.num_columns, kBlock));
  uint32_t stored[kMaxWords][kMaxPanelWidth], packed[kMaxWords][kMaxPanelWidth];
  for (Index at = 0; at < row_bytes; at += superblock_bytes) {
    for (Index row = 0; row < panel_width_; ++row) {
      uint32_t words[kMaxWords] = {};
      if (const std::byte* bytes = source.rows[row]) {
        std::memcpy(words, bytes + at, size_t(std::min(superblock_bytes, row_bytes - at)));
      }
      for (Index w = 0; 4 * w < superblock_bytes; ++w) stored[w][row] = words[w];
    }
    for (size_t w = 0; w < flips_.size(); ++w) std::fill_n(packed[w], panel_width_, flips_[w]);
    for (const auto [to, from, rotation, mask] : moves_) {
      for (Index row = 0; row < panel_width_; ++row) {
        const uint32_t word = stored[from][row];  // not std::rotl, which is not vectorized
        packed[to][row] ^= (word << rotation | word >> 1 >> (31 - rotation)) & mask;
      }
    }
    for (int w = 0; w < num_f16_words_; ++w) {
      uint16_t halves[2 * kMaxPanelWidth];
      for (Index row = 0; row < panel_width_; ++row) {
        halves[row] = uint16_t(packed[w][row]);
        halves[panel_width_ + row] = uint16_t(packed[w][row] >> 16);
      }
      std::memcpy(packed[w], halves, size_t(4 * panel_width_));
    }
    for (size_t w = 0; w < flips_.size() && panel < end; ++w, panel += 4 * panel_width_) {
      std::memcpy(panel, packed[w], size_t(4 * panel_width_));
    }
  }
}

}  // namespace tokenmill
