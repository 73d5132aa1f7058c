#include "tool/video/ffmpeg/complaints.h"

#include <mutex>
#include <string_view>

namespace onepass::tool {
namespace {

void read_log(void* source, int level, const char* format, va_list /*values*/) {
  const AVClass* kind = source != nullptr ? *static_cast<const AVClass**>(source) : nullptr;
  void* flag = nullptr;
  if (kind == avformat_get_class() && level <= AV_LOG_ERROR) {
    flag = static_cast<AVFormatContext*>(source)->opaque;
  } else if (kind == avcodec_get_class() && std::string_view(format).starts_with("concealing")) {
    // The frame is marked as well, but with several threads the mark may come too late.
    flag = static_cast<AVCodecContext*>(source)->opaque;
  }
  if (flag != nullptr) {
    *static_cast<std::atomic<bool>*>(flag) = true;
  }
}

void* listening(std::atomic<bool>& flag) {
  static std::once_flag once;
  std::call_once(once, av_log_set_callback, read_log);
  return &flag;
}

}  // namespace

void listen_to(AVFormatContext& demuxer, std::atomic<bool>& flag) {
  demuxer.opaque = listening(flag);
}

void listen_to(AVCodecContext& decoder, std::atomic<bool>& flag) {
  decoder.opaque = listening(flag);
}

}  // namespace onepass::tool
