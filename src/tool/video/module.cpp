#include "tool/video/module.h"

#include <dlfcn.h>

#include "tool/error.h"

namespace onepass::tool {

std::shared_ptr<Video> open_video(const std::filesystem::path& path, double fps) {
  void* module = dlopen("libonepass-video.so", RTLD_NOW);  // and it stays loaded
  void* opener = module != nullptr ? dlsym(module, "onepass_open_video") : nullptr;
  if (opener == nullptr) {
    stop("the video reader cannot be loaded (", dlerror(),
         "); it needs FFmpeg's libraries, and a tool that was installed with `cmake --install`");
  }
  std::shared_ptr<Video> video;
  reinterpret_cast<decltype(&onepass_open_video)>(opener)(path, fps, video);
  return video;
}

}  // namespace onepass::tool
