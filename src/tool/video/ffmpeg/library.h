// FFmpeg's headers, with owners for its objects and exceptions for its errors.
#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/avstring.h>
#include <libavutil/dovi_meta.h>
#include <libavutil/opt.h>
#include <libavutil/pixdesc.h>
#include <libswscale/swscale.h>
}

#include <array>
#include <memory>
#include <new>

#include "tool/error.h"
#include "tool/video/video.h"

namespace onepass::tool {

struct Release {
  void operator()(AVFormatContext* format) const { avformat_close_input(&format); }
  void operator()(AVCodecContext* codec) const { avcodec_free_context(&codec); }
  void operator()(AVPacket* packet) const { av_packet_free(&packet); }
  void operator()(AVFrame* frame) const { av_frame_free(&frame); }
  void operator()(SwsContext* scaler) const { sws_freeContext(scaler); }
  void operator()(AVIOContext* input) const {
    av_free(input->buffer);
    avio_context_free(&input);
  }
};

template <typename Object>
using Owned = std::unique_ptr<Object, Release>;

// For what an allocating function returned.
template <typename Object>
Owned<Object> owned(Object* object) {
  if (object == nullptr) {
    throw std::bad_alloc();
  }
  return Owned<Object>(object);
}

template <typename... Parts>
void check(int status, const Parts&... what) {
  if (status == AVERROR(ENOMEM)) {
    throw std::bad_alloc();
  }
  if (status < 0) {
    std::array<char, AV_ERROR_MAX_STRING_SIZE> cause{};
    av_strerror(status, cause.data(), cause.size());
    stop(what..., ": ", cause.data());
  }
}

inline void check_frame_size(int64_t width, int64_t height) {
  if (width * height > kMaxFramePixels) {
    stop("frames of ", width, " x ", height, " are over the limit of ", kMaxFramePixels, " pixels");
  }
}

}  // namespace onepass::tool
