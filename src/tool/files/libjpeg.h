// libjpeg with exceptions, notices in place of printing, and output to memory.
#pragma once

#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
// clang-format on

#include <opencv2/core.hpp>

#include "tool/files/bytes.h"

namespace onepass::tool {

[[noreturn]] void on_jpeg_error(j_common_ptr codec);
void on_jpeg_message(j_common_ptr codec, int level);

template <typename Struct>
struct JpegCoder : Struct {
  explicit JpegCoder(Notices& notices) : Struct{} {
    this->err = jpeg_std_error(&errors);
    this->client_data = &notices;
    errors.error_exit = on_jpeg_error;
    errors.emit_message = on_jpeg_message;
  }
  JpegCoder(const JpegCoder&) = delete;
  JpegCoder& operator=(const JpegCoder&) = delete;
  ~JpegCoder() { jpeg_destroy(reinterpret_cast<j_common_ptr>(static_cast<Struct*>(this))); }

  jpeg_error_mgr errors{};
};

// jpeg_mem_dest would cost a copy, and loses track of its buffer after an error.
struct JpegDestination : jpeg_destination_mgr {
  JpegDestination() : jpeg_destination_mgr{} {
    init_destination = [](j_compress_ptr jpeg) { grow(jpeg); };
    empty_output_buffer = grow;
    term_destination = [](j_compress_ptr jpeg) {
      auto& self = *static_cast<JpegDestination*>(jpeg->dest);
      self.bytes.resize(self.bytes.size() - self.free_in_buffer);
    };
  }

  static boolean grow(j_compress_ptr jpeg) {
    auto& self = *static_cast<JpegDestination*>(jpeg->dest);
    self.free_in_buffer = size_t{1} << 18;
    self.bytes.resize(self.bytes.size() + self.free_in_buffer);
    self.next_output_byte = &self.bytes[self.bytes.size() - self.free_in_buffer];
    return TRUE;
  }

  Bytes bytes;
};

// Before and after jpeg_start_compress, for 8-bit grey or RGB.
void prepare(jpeg_compress_struct& jpeg, JpegDestination& destination, const cv::Mat& samples);
void finish(jpeg_compress_struct& jpeg, const cv::Mat& samples);

}  // namespace onepass::tool
