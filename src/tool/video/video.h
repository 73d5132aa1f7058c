// A video as a source of photos. As in files/photo.h, nothing here prints, and an error's message
// names the cause but not the file.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tool/files/photo.h"

namespace onepass::tool {

// A decoder holds a dozen frames or more, so the limit is lower than a photo's.
inline constexpr int64_t kMaxFramePixels = int64_t{1} << 26;
inline constexpr int64_t kMaxVideoFrames = 5'000'000;
inline constexpr int64_t kMaxChosenFrames = 20'000;

// How far apart the frames may be that threads ask for at one time.
inline constexpr int64_t kMostAtOnce = 16;

class Video {
 public:
  // What the file tells without being decoded.
  struct Extent {
    int64_t frames = 0;
    double seconds = 0;
  };

  struct Choice {
    std::vector<int64_t> numbers;  // rising; the first frame that a player shows is 1
    std::vector<std::string> notices;
  };

  virtual ~Video() = default;

  [[nodiscard]] virtual Extent extent() const = 0;

  // Decodes all of it, to find the sharpest frame of each interval and any damage. Call it once.
  virtual Choice choose(const std::function<void()>& after_interval) = 0;

  // These take a number that `choose` gave, on any thread. A photo is upright sRGB with square
  // pixels, and is written as JPEG. Reading in rising order decodes the video once; going back
  // starts it again.
  [[nodiscard]] virtual Description describe(int64_t number) const = 0;
  virtual Photo read(int64_t number) = 0;

  // Frees what `read` keeps from one call to the next.
  virtual void rest() = 0;
};

// An interval lasts 1 / `fps` seconds. Throws for a video that is cut short or over a limit.
std::shared_ptr<Video> open_video(const std::filesystem::path& path, double fps);

}  // namespace onepass::tool
