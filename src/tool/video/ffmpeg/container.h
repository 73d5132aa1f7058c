// The compressed frames of a video file. FFmpeg is given the file's bytes and never its name, and
// may open nothing else, so neither a name nor a playlist can lead it to another file or a URL.
#pragma once

#include <atomic>
#include <cstdio>
#include <filesystem>
#include <span>

#include "tool/video/ffmpeg/library.h"
#include "tool/video/tags.h"

namespace onepass::tool {

class Container {
 public:
  explicit Container(const std::filesystem::path& path);

  // The main video stream's next packet, from its first key frame on, or null at the end.
  Owned<AVPacket> next();

  [[nodiscard]] const AVStream& stream() const { return *stream_; }
  [[nodiscard]] VideoTags tags() const;
  // Empty if the stream has none of that type.
  [[nodiscard]] std::span<const uint8_t> side_data(AVPacketSideDataType type) const;

 private:
  void open();
  void choose_stream();
  Owned<AVPacket> read_packet();
  void check_length() const;
  [[nodiscard]] std::string tag(std::initializer_list<const char*> keys) const;

  std::unique_ptr<FILE, int (*)(FILE*)> file_{nullptr, std::fclose};
  std::atomic<bool> has_complained_ = false;
  Owned<AVIOContext> input_;
  Owned<AVFormatContext> format_;
  AVStream* stream_ = nullptr;
  Owned<AVPacket> first_;
  int64_t last_dts_ = 0;
};

}  // namespace onepass::tool
