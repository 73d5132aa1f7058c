// The video reader is a module that the tool loads when it meets a video. FFmpeg brings over a
// hundred libraries with it, and loading them takes twice as long as the rest of the tool's start.
#pragma once

#include "tool/video/video.h"

// `open_video`, by a name that dlsym can find.
extern "C" void onepass_open_video(const std::filesystem::path& path, double fps,
                                   std::shared_ptr<onepass::tool::Video>& video);
