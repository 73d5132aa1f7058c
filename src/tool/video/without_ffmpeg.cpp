#include "tool/error.h"
#include "tool/video/video.h"

namespace onepass::tool {

std::shared_ptr<Video> open_video(const std::filesystem::path& /*path*/, double /*fps*/) {
  stop(
      "this build reads no videos; install FFmpeg's libavformat-dev and libswscale-dev, and build "
      "it again with ONEPASS_VIDEO on");
}

}  // namespace onepass::tool
