#include "tool/files/libjpeg.h"

#include <jerror.h>

#include <array>
#include <stdexcept>

namespace onepass::tool {
namespace {

std::string last_message(j_common_ptr codec) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  codec->err->format_message(codec, text.data());
  return text.data();
}

}  // namespace

// libjpeg expects this not to return, and holds nothing that jpeg_destroy would not free.
void on_jpeg_error(j_common_ptr codec) {
  if (codec->err->msg_code == JERR_OUT_OF_MEMORY) {
    throw std::bad_alloc();
  }
  throw std::runtime_error((codec->is_decompressor != 0 ? "damaged or unsupported JPEG: " : "") +
                           last_message(codec));
}

// libjpeg calls it only a warning when it has to make pixels up.
void on_jpeg_message(j_common_ptr codec, int level) {
  if (level >= 0) {
    return;
  }
  switch (codec->err->msg_code) {
    case JWRN_ADOBE_XFORM:
    case JWRN_JFIF_MAJOR:
    case JWRN_NOT_SEQUENTIAL:
    case JWRN_BOGUS_ICC:  // its segments are then copied as they are
      return;
    case JWRN_EXTRANEOUS_DATA:
      if (codec->err->num_warnings++ == 0) {
        static_cast<Notices*>(codec->client_data)
            ->push_back("may be damaged (" + last_message(codec) + ")");
      }
      return;
    default:
      on_jpeg_error(codec);
  }
}

void prepare(jpeg_compress_struct& jpeg, JpegDestination& destination, const cv::Mat& samples) {
  jpeg_create_compress(&jpeg);
  jpeg.dest = &destination;
  jpeg.image_width = samples.cols;
  jpeg.image_height = samples.rows;
  jpeg.input_components = samples.channels();
  jpeg.in_color_space = samples.channels() == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&jpeg);
  jpeg.write_JFIF_header = FALSE;  // a photo's own is copied, and a thumbnail must have none
}

void finish(jpeg_compress_struct& jpeg, const cv::Mat& samples) {
  for (int y = 0; y < samples.rows; ++y) {
    auto* row = const_cast<JSAMPROW>(samples.ptr(y));
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
}

}  // namespace onepass::tool
