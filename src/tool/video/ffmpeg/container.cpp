#include "tool/video/ffmpeg/container.h"

#include <sys/stat.h>

#include <string_view>
#include <system_error>
#include <tuple>

#include "tool/video/ffmpeg/complaints.h"

namespace onepass::tool {
namespace {

// Those that hold their own pictures, unlike playlists, scripts and image sequences.
constexpr const char* kContainers = "mov,matroska,avi,mpegts,mpeg,asf,flv,mxf,dv";
constexpr const char* kCutShort =
    "damaged video: the file is cut short, or a part of it is missing";

int read_bytes(void* opaque, uint8_t* bytes, int size) {
  auto* file = static_cast<FILE*>(opaque);
  if (const size_t count = std::fread(bytes, 1, size, file); count > 0) {
    return static_cast<int>(count);
  }
  return std::ferror(file) != 0 ? AVERROR(EIO) : AVERROR_EOF;
}

int64_t seek_to(void* opaque, int64_t offset, int whence) {
  auto* file = static_cast<FILE*>(opaque);
  if (struct stat status{}; whence == AVSEEK_SIZE) {
    return fstat(fileno(file), &status) == 0 ? status.st_size : AVERROR(errno);
  }
  return fseeko(file, offset, whence) == 0 ? ftello(file) : AVERROR(errno);
}

// A phone may add a track with one or two larger pictures.
std::tuple<bool, int64_t, int64_t> rank_of(const AVStream& stream) {
  return {(stream.disposition & AV_DISPOSITION_DEFAULT) != 0, stream.nb_frames,
          int64_t{stream.codecpar->width} * stream.codecpar->height};
}

}  // namespace

Container::Container(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);  // fails for all but regular files
  if (error) {
    throw std::system_error(error, "cannot be read");
  }
  if (size == 0) {
    stop("the file is empty");
  }
  file_.reset(std::fopen(path.c_str(), "rbe"));
  if (!file_) {
    throw std::system_error(errno, std::generic_category(), "cannot be read");
  }
  open();
  // avformat_find_stream_info is not called, since it would decode before the limits are checked.
  choose_stream();
  do {
    first_ = read_packet();
  } while (first_ && (first_->flags & AV_PKT_FLAG_KEY) == 0);
  if (!first_) {
    stop(stream_ == nullptr ? "it holds no video" : kCutShort);
  }
  check_frame_size(stream_->codecpar->width, stream_->codecpar->height);
}

void Container::open() {
  Owned<AVFormatContext> format = owned(avformat_alloc_context());
  listen_to(*format, has_complained_);
  constexpr int kBufferSize = 1 << 16;
  auto* buffer = static_cast<uint8_t*>(av_malloc(kBufferSize));
  if (buffer != nullptr) {
    input_.reset(
        avio_alloc_context(buffer, kBufferSize, 0, file_.get(), read_bytes, nullptr, seek_to));
  }
  if (!input_) {
    av_free(buffer);
    throw std::bad_alloc();
  }
  const AVInputFormat* kind = nullptr;
  const int status = av_probe_input_buffer2(input_.get(), &kind, "", nullptr, 0, 0);
  if (status == AVERROR_INVALIDDATA ||
      (status >= 0 && av_match_list(kind->name, kContainers, ',') <= 0)) {
    stop("not an MP4, MOV, Matroska, WebM, AVI, MPEG, WMV, FLV, MXF or DV video");
  }
  check(status, "cannot be read");

  format->pb = input_.get();
  format->io_open = [](AVFormatContext*, AVIOContext**, const char*, int, AVDictionary**) {
    return AVERROR(EPERM);
  };
  check(av_opt_set(format.get(), "protocol_whitelist", "none", 0), "cannot be read");
  AVFormatContext* opened = format.release();  // which a failure frees
  const int opening = avformat_open_input(&opened, "", kind, nullptr);
  // A header is small, unless a damaged count asks for gigabytes.
  check(opening == AVERROR(ENOMEM) ? AVERROR_INVALIDDATA : opening, "damaged or unfinished video");
  format_.reset(opened);
}

void Container::choose_stream() {
  const std::span streams(format_->streams, format_->nb_streams);
  for (AVStream* stream : streams) {
    if (stream->codecpar->codec_type == AVMEDIA_TYPE_VIDEO &&
        (stream->disposition & AV_DISPOSITION_ATTACHED_PIC) == 0 &&
        (stream_ == nullptr || rank_of(*stream) > rank_of(*stream_))) {
      stream_ = stream;
    }
  }
  for (AVStream* stream : streams) {
    stream->discard = stream_ == nullptr || stream == stream_ ? AVDISCARD_DEFAULT : AVDISCARD_ALL;
  }
}

Owned<AVPacket> Container::read_packet() {
  Owned<AVPacket> packet = owned(av_packet_alloc());
  do {
    av_packet_unref(packet.get());
    has_complained_ = false;
    const int status = av_read_frame(format_.get(), packet.get());
    if (status != AVERROR(ENOMEM) && has_complained_) {
      stop(kCutShort);
    }
    if (status == AVERROR_EOF) {
      check_length();
      return nullptr;
    }
    check(status, "damaged video");
    if (stream_ == nullptr) {  // some containers announce a stream only with its first packet
      choose_stream();
    }
  } while (stream_ == nullptr || packet->stream_index != stream_->index || packet->size == 0);
  if ((packet->flags & AV_PKT_FLAG_CORRUPT) != 0) {
    stop(kCutShort);
  }
  last_dts_ = packet->dts;
  return packet;
}

// A file that ends between two frames seems whole, but for what its header promised.
void Container::check_length() const {
  if (stream_ == nullptr) {
    return;
  }
  const int entries = avformat_index_get_entries_count(stream_);
  if (entries > 0 &&
      avformat_index_get_entry(stream_, entries - 1)->pos >= avio_size(input_.get())) {
    stop(kCutShort);
  }
  // An AVI file's index is at its end. Its header counts the ticks, a frame lasting one or a few.
  constexpr int64_t kLongestFrame = 4;
  if (format_->iformat->name == std::string_view("avi") &&
      last_dts_ < stream_->nb_frames - kLongestFrame) {
    stop(kCutShort);
  }
}

Owned<AVPacket> Container::next() { return first_ ? std::move(first_) : read_packet(); }

std::string Container::tag(std::initializer_list<const char*> keys) const {
  constexpr size_t kLongest = 200;
  for (const char* key : keys) {
    for (const AVDictionary* tags : {format_->metadata, stream_->metadata}) {
      if (const AVDictionaryEntry* entry = av_dict_get(tags, key, nullptr, 0)) {
        return std::string(std::string_view(entry->value).substr(0, kLongest));
      }
    }
  }
  return {};
}

VideoTags Container::tags() const {
  return {
      .make = tag({"com.apple.quicktime.make", "com.android.manufacturer", "make", "company_name"}),
      .model = tag({"com.apple.quicktime.model", "com.android.model", "model", "product_name"}),
      .lens = tag({"com.apple.quicktime.camera.lens_model"}),
      .focal_length = tag({"com.apple.quicktime.camera.focal_length.35mm_equivalent"}),
      .time = tag({"com.apple.quicktime.creationdate", "creation_time"}),
      .place = tag({"com.apple.quicktime.location.ISO6709", "location"})};
}

std::span<const uint8_t> Container::side_data(AVPacketSideDataType type) const {
#if LIBAVFORMAT_VERSION_MAJOR >= 61
  const std::span all(stream_->codecpar->coded_side_data, stream_->codecpar->nb_coded_side_data);
#else
  const std::span all(stream_->side_data, stream_->nb_side_data);
#endif
  for (const AVPacketSideData& data : all) {
    if (data.type == type) {
      return {data.data, data.size};
    }
  }
  return {};
}

}  // namespace onepass::tool
