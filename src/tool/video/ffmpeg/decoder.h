// A video's frames in the order that a player shows them. It always starts at the beginning: after
// a seek, many files give other frames or other pixels.
#pragma once

#include "tool/video/ffmpeg/container.h"

namespace onepass::tool {

class Decoder {
 public:
  explicit Decoder(const std::filesystem::path& path);

  // Null at the end. Throws at the first damage, where a player would conceal it.
  Owned<AVFrame> next();

  // Of the frame that `next` gave last: its number, from 1, and its time after the first.
  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  void check_decoding(int status) const;
  void keep_time(const AVFrame& frame);

  Container container_;
  std::atomic<bool> has_concealed_ = false;
  Owned<AVCodecContext> codec_;
  int64_t number_ = 0;
  double start_ = 0, seconds_ = 0;
};

// Throws if this FFmpeg has none.
const AVCodec& decoder_for(const AVStream& stream);

}  // namespace onepass::tool
