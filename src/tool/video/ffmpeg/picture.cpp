#include "tool/video/ffmpeg/picture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace onepass::tool {
namespace {

constexpr const char* kUnsupported = "unsupported video: its pixels cannot be converted";

AVPixelFormat format_of(const AVFrame& frame) { return static_cast<AVPixelFormat>(frame.format); }

// The rows of a frame that are of one moment.
struct Field {
  explicit Field(const AVFrame& frame) : size(frame.width, frame.height) {
    // Where colour has half the rows, its rows alternate between the fields too.
    const int step = is_interlaced(frame) && frame.height >= 4 ? 2 : 1;
    size.height /= step;
    for (size_t plane = 0; plane < planes.size(); ++plane) {
      planes[plane] = frame.data[plane];
      strides[plane] = frame.linesize[plane] * step;
    }
  }

  cv::Size size;
  std::array<const uint8_t*, 4> planes{};
  std::array<int, 4> strides{};
};

cv::Mat scaled(SwsContext& scaler, const Field& field, cv::Size size, int type) {
  // swscale writes whole vectors, past the end of a row.
  cv::Mat padded(size.height + 1, (size.width / 64 + 2) * 64, type);
  const std::array<uint8_t*, 4> planes{padded.data};
  const std::array<int, 4> strides{static_cast<int>(padded.step[0])};
  check(sws_scale(&scaler, field.planes.data(), field.strides.data(), 0, field.size.height,
                  planes.data(), strides.data()),
        kUnsupported);
  return padded({{}, size});
}

Primaries primaries_of(const AVFrame& frame) {
  switch (frame.color_primaries) {
    case AVCOL_PRI_BT2020:
      return Primaries::kBt2020;
    case AVCOL_PRI_SMPTE431:
    case AVCOL_PRI_SMPTE432:
      return Primaries::kP3;
    case AVCOL_PRI_UNSPECIFIED:
      return is_hdr(transfer_of(frame)) ? Primaries::kBt2020 : Primaries::kSrgb;
    default:
      return Primaries::kSrgb;
  }
}

int matrix_of(const AVFrame& frame) {
  switch (frame.colorspace) {
    case AVCOL_SPC_BT709:
    case AVCOL_SPC_FCC:
    case AVCOL_SPC_BT470BG:
    case AVCOL_SPC_SMPTE170M:
    case AVCOL_SPC_SMPTE240M:
    case AVCOL_SPC_BT2020_NCL:
      return frame.colorspace;  // swscale numbers them alike
    case AVCOL_SPC_RGB:
    case AVCOL_SPC_RESERVED:
    case AVCOL_SPC_UNSPECIFIED:  // as players guess
      if (primaries_of(frame) == Primaries::kBt2020) {
        return SWS_CS_BT2020;
      }
      return frame.width >= 1280 || frame.height > 576 ? SWS_CS_ITU709 : SWS_CS_ITU601;
    default:
      stop("unsupported video: its colours are not RGB or YCbCr");
  }
}

// Before it is turned. Players make pixels square by changing the width.
cv::Size square_size(const AVFrame& frame) {
  const AVRational aspect = frame.sample_aspect_ratio;
  constexpr double kMostStretch = 8;
  const double stretch = aspect.num > 0 && aspect.den > 0 ? av_q2d(aspect) : 1;
  if (stretch > kMostStretch || stretch < 1 / kMostStretch) {
    stop("damaged video: it gives its pixels a shape of ", aspect.num, ":", aspect.den);
  }
  const int64_t width = std::max<int64_t>(std::llround(frame.width * stretch), 1);
  check_frame_size(width, frame.height);
  return {static_cast<int>(width), frame.height};
}

cv::Mat rgb_of(const AVFrame& frame, int depth) {
  const Field field(frame);
  const cv::Size size = square_size(frame);
  const Owned<SwsContext> scaler = owned(sws_alloc_context());
  const auto set = [&](const char* name, int64_t value) {
    check(av_opt_set_int(scaler.get(), name, value, 0), kUnsupported);
  };
  set("srcw", field.size.width);
  set("srch", field.size.height);
  set("src_format", frame.format);
  set("dstw", size.width);
  set("dsth", size.height);
  set("dst_format", depth == CV_8U ? AV_PIX_FMT_RGB24 : AV_PIX_FMT_RGB48);
  set("sws_flags", SWS_BICUBIC | SWS_ACCURATE_RND | SWS_FULL_CHR_H_INT | SWS_FULL_CHR_H_INP);
  if (frame.chroma_location == AVCHROMA_LOC_LEFT || frame.chroma_location == AVCHROMA_LOC_TOPLEFT) {
    set("src_h_chr_pos", 0);
  }
  if (frame.chroma_location == AVCHROMA_LOC_TOPLEFT) {
    set("src_v_chr_pos", 0);
  }
  check(sws_init_context(scaler.get(), nullptr, nullptr), kUnsupported);
  constexpr int kUnchanged = 1 << 16;
  const int* matrix = sws_getCoefficients(matrix_of(frame));
  const int is_full_range = frame.color_range == AVCOL_RANGE_JPEG ? 1 : 0;
  sws_setColorspaceDetails(scaler.get(), matrix, is_full_range, matrix, 1, 0, kUnchanged,
                           kUnchanged);
  return scaled(*scaler, field, size, CV_MAKETYPE(depth, 3));
}

}  // namespace

Turn turn_of(std::span<const uint8_t> display_matrix) {
  std::array<int32_t, 9> matrix{};
  if (display_matrix.size() < sizeof(matrix)) {
    return {};
  }
  std::memcpy(matrix.data(), display_matrix.data(), sizeof(matrix));
  // It takes (x, y) to (x m[0] + y m[3], x m[1] + y m[4]).
  if (std::abs(int64_t{matrix[1]}) > std::abs(int64_t{matrix[0]})) {
    return {true, matrix[3] < 0, matrix[1] < 0};
  }
  return {false, matrix[0] < 0, matrix[4] < 0};
}

Transfer transfer_of(const AVFrame& frame) {
  switch (frame.color_trc) {
    case AVCOL_TRC_SMPTE2084:
      return Transfer::kPq;
    case AVCOL_TRC_ARIB_STD_B67:
      return Transfer::kHlg;
    case AVCOL_TRC_LINEAR:
      return Transfer::kLinear;
    default:
      return Transfer::kOrdinary;
  }
}

bool is_interlaced(const AVFrame& frame) {
#ifdef AV_FRAME_FLAG_INTERLACED
  return (frame.flags & AV_FRAME_FLAG_INTERLACED) != 0;
#else
  return frame.interlaced_frame != 0;
#endif
}

cv::Size size_of(const AVFrame& frame, Turn turn) {
  matrix_of(frame);
  const cv::Size size = square_size(frame);
  return turn.transposes ? cv::Size(size.height, size.width) : size;
}

cv::Mat picture_of(const AVFrame& frame, Turn turn) {
  const Transfer transfer = transfer_of(frame);
  const Primaries primaries = primaries_of(frame);
  const cv::Mat stored = transfer == Transfer::kOrdinary && primaries == Primaries::kSrgb
                             ? rgb_of(frame, CV_8U)
                             : to_srgb(rgb_of(frame, CV_16U), transfer, primaries);
  cv::Mat picture = turn.transposes ? cv::Mat(stored.t()) : stored.clone();
  if (turn.mirrors_x) {
    cv::flip(picture, picture, 1);
  }
  if (turn.mirrors_y) {
    cv::flip(picture, picture, 0);
  }
  return picture;
}

// The energy of the differences between neighbours, in a copy that is small enough to have lost
// most noise. It is divided by the brightness, so that a change of exposure does not pass for one
// of focus.
double Sharpness::of(const AVFrame& frame) {
  constexpr int kLongSide = 1000;
  constexpr double kDark = 16;  // keeps the noise of a black frame from winning
  const Field field(frame);
  const int factor = (std::max(frame.width, frame.height) + kLongSide - 1) / kLongSide;
  const cv::Size size(std::max(field.size.width / factor, 2),
                      std::max(field.size.height / factor, 2));
  scaler_.reset(sws_getCachedContext(scaler_.release(), field.size.width, field.size.height,
                                     format_of(frame), size.width, size.height, AV_PIX_FMT_GRAY8,
                                     SWS_AREA, nullptr, nullptr, nullptr));
  if (!scaler_) {
    stop(kUnsupported);
  }
  const cv::Mat grey = scaled(*scaler_, field, size, CV_8U);
  const cv::Rect most(0, 0, size.width - 1, size.height - 1);
  const double energy = cv::norm(grey(most), grey(most + cv::Point(1, 0)), cv::NORM_L2SQR) +
                        cv::norm(grey(most), grey(most + cv::Point(0, 1)), cv::NORM_L2SQR);
  const double brightness = cv::mean(grey)[0] + kDark;
  return energy / (most.area() * brightness * brightness);
}

}  // namespace onepass::tool
