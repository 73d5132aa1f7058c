// FFmpeg steps over some damage and tells only its log. This reads the log, and prints none of it.
#pragma once

#include <atomic>

#include "tool/video/ffmpeg/library.h"

namespace onepass::tool {

// From now on, `flag` is set if the demuxer meets an error, or the decoder makes up pixels. It must
// outlive the context.
void listen_to(AVFormatContext& demuxer, std::atomic<bool>& flag);
void listen_to(AVCodecContext& decoder, std::atomic<bool>& flag);

}  // namespace onepass::tool
