// libtiff with exceptions, no printing, and files in memory.
#pragma once

#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "tool/files/bytes.h"

namespace onepass::tool {

class Tiff {
 public:
  // Without a file to read, it writes one.
  explicit Tiff(std::string_view file = {}) : content_(file), writes_(file.empty()) {
    const std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    handle_.reset(TIFFClientOpenExt(
        "TIFF", writes_ ? "w" : "r", this, read, write, seek, [](void*) { return 0; },
        [](void* self) -> toff_t { return of(self).content_.size(); }, nullptr, nullptr,
        options.get()));
    require(handle_ != nullptr);
  }
  Tiff(const Tiff&) = delete;
  Tiff& operator=(const Tiff&) = delete;

  [[nodiscard]] TIFF* get() const { return handle_.get(); }
  [[nodiscard]] std::string_view content() const { return content_; }

  void require(bool succeeded) const {
    if (!succeeded) {
      throw std::runtime_error((writes_ ? "" : "damaged or unsupported TIFF: ") +
                               printable(error_.data()));
    }
  }

  template <typename Value = uint16_t>
  [[nodiscard]] Value field(uint32_t tag, Value value = 0) const {
    TIFFGetFieldDefaulted(get(), tag, &value);
    return value;
  }

  [[nodiscard]] std::string block(uint32_t tag) const {
    uint32_t size = 0;
    const char* data = nullptr;
    return TIFFGetField(get(), tag, &size, &data) != 0 ? std::string(data, size) : "";
  }

  template <typename... Values>
  void set(uint32_t tag, Values... values) {
    require(TIFFSetField(get(), tag, values...) != 0);
  }

 private:
  static Tiff& of(void* self) { return *static_cast<Tiff*>(self); }

  static int on_error(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* format,
                      va_list arguments) {
    std::vsnprintf(of(self).error_.data(), of(self).error_.size(), format, arguments);
    return 1;
  }

  static tmsize_t read(void* self, void* data, tmsize_t size) {
    Tiff& tiff = of(self);
    const size_t count = tiff.content_.copy(static_cast<char*>(data), size,
                                            std::min(tiff.at_, tiff.content_.size()));
    tiff.at_ += count;
    return static_cast<tmsize_t>(count);
  }

  static tmsize_t write(void* self, void* data, tmsize_t size) {
    Tiff& tiff = of(self);
    tiff.written_.resize(std::max(tiff.written_.size(), tiff.at_ + size));
    std::memcpy(tiff.written_.data() + tiff.at_, data, size);
    tiff.content_ = tiff.written_;
    tiff.at_ += size;
    return size;
  }

  static toff_t seek(void* self, toff_t offset, int whence) {
    Tiff& tiff = of(self);
    if (whence == SEEK_CUR) {
      return tiff.at_ += offset;
    }
    return tiff.at_ = offset + (whence == SEEK_END ? tiff.content_.size() : 0);
  }

  std::string_view content_;
  std::string written_;
  bool writes_;
  size_t at_ = 0;
  std::array<char, 256> error_{"its pixels cannot be read"};
  std::unique_ptr<TIFF, decltype(&TIFFClose)> handle_{nullptr, TIFFClose};
};

}  // namespace onepass::tool
