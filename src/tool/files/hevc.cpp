#include "tool/files/hevc.h"

#include "tool/files/heif_boxes.h"

namespace onepass::tool {
namespace {

// The bits of a unit's start, without the bytes that keep it from looking like a start code.
class Bits {
 public:
  explicit Bits(std::string_view unit) {
    int zeros = 0;
    for (const char byte : unit.substr(0, 256)) {
      if (zeros < 2 || byte != 3) {
        data_ += byte;
      }
      zeros = byte == 0 ? zeros + 1 : 0;
    }
  }

  void skip(uint64_t count) { at_ += count; }

  uint64_t take(int count) {
    uint64_t value = 0;
    for (; count > 0; --count, ++at_) {
      if (at_ / 8 >= data_.size()) {
        heif::fail("its HEVC settings are cut short");
      }
      value = value << 1 | (static_cast<uint8_t>(data_[at_ / 8]) >> (7 - at_ % 8) & 1);
    }
    return value;
  }

  uint64_t take_golomb() {
    int zeros = 0;
    while (zeros < 32 && take(1) == 0) {
      ++zeros;
    }
    return (uint64_t{1} << zeros) - 1 + take(zeros);
  }

 private:
  std::string data_;
  size_t at_ = 0;
};

// ITU-T H.265, 7.3.2.2.
void check_unit(std::string_view unit, cv::Size size) {
  constexpr uint64_t kSequenceParameters = 33;
  constexpr int kProfileBits = 88;
  constexpr int kLevelBits = 8;
  constexpr uint64_t kMostPadding = 128;
  Bits bits(unit);
  if (unit.empty() || (bits.take(7) & 63) != kSequenceParameters) {
    return;
  }
  bits.skip(9 + 4);
  const uint64_t sublayers = bits.take(3);
  bits.skip(1 + kProfileBits + kLevelBits);
  uint64_t sublayer_bits = sublayers > 0 ? 2 * (8 - sublayers) : 0;
  for (uint64_t layer = 0; layer < sublayers; ++layer) {
    sublayer_bits += kProfileBits * bits.take(1);
    sublayer_bits += kLevelBits * bits.take(1);
  }
  bits.skip(sublayer_bits);
  bits.take_golomb();
  bits.skip(bits.take_golomb() == 3 ? 1 : 0);
  const uint64_t width = bits.take_golomb();
  const uint64_t height = bits.take_golomb();
  if (width > size.width + kMostPadding || height > size.height + kMostPadding) {
    heif::fail("its picture is larger than its header says");
  }
}

}  // namespace

void require_hevc_within(std::string_view settings, std::string_view data, cv::Size size) {
  heif::Fields header(settings);
  header.bytes(22);
  for (uint64_t lists = header.number(1); lists > 0; --lists) {
    header.bytes(1);
    for (uint64_t units = header.number(2); units > 0; --units) {
      check_unit(header.bytes(header.number(2)), size);
    }
  }
  for (heif::Fields units(data); !units.rest.empty();) {
    check_unit(units.bytes(units.number(4)), size);
  }
}

}  // namespace onepass::tool
