#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "tool/video/ffmpeg/decoder.h"
#include "tool/video/ffmpeg/picture.h"
#include "tool/video/module.h"

namespace onepass::tool {
namespace {

double interval_at(double seconds, double fps) {
  constexpr double kRounding = 0.00075;  // Matroska's times are whole milliseconds
  return std::floor((seconds + kRounding) * fps);
}

void check_counts(int64_t frames, int64_t intervals) {
  if (frames > kMaxVideoFrames) {
    stop("it is over the limit of ", kMaxVideoFrames, " frames; cut it into parts");
  }
  if (intervals > kMaxChosenFrames) {
    stop("it would give more than the limit of ", kMaxChosenFrames, " frames; lower --fps");
  }
}

// Reads every packet, since many headers give no length, or a wrong one.
Video::Extent extent_of(Container& container, double fps) {
  Video::Extent extent;
  std::set<double> intervals;
  std::optional<double> start;
  while (const Owned<AVPacket> packet = container.next()) {
    const int64_t stamp = packet->pts != AV_NOPTS_VALUE ? packet->pts : packet->dts;
    if (stamp != AV_NOPTS_VALUE && (packet->flags & AV_PKT_FLAG_DISCARD) == 0) {
      const double time = static_cast<double>(stamp) * av_q2d(container.stream().time_base);
      start = start.value_or(time);
      extent.seconds = std::max(extent.seconds, time - *start);
      intervals.insert(interval_at(std::max(time - *start, 0.0), fps));
    }
    check_counts(++extent.frames, std::ssize(intervals));
  }
  return extent;
}

// Most Dolby Vision is also HLG, PQ or ordinary video. Profile 5 is not, and would look green.
void check_dolby_vision(const Container& container) {
  const auto record = container.side_data(AV_PKT_DATA_DOVI_CONF);
  using Record = AVDOVIDecoderConfigurationRecord;
  if (record.size() >= sizeof(Record) && record[offsetof(Record, dv_profile)] == 5) {
    stop("unsupported video: Dolby Vision profile 5; export it as HLG or HDR10");
  }
}

std::vector<std::string> notices_for(const AVFrame& frame) {
  std::vector<std::string> notices;
  if (is_hdr(transfer_of(frame))) {
    notices.emplace_back("it is HDR, and its frames are tone-mapped to sRGB");
  }
  if (is_interlaced(frame)) {
    notices.emplace_back("it is interlaced, and each frame is made from one field");
  }
  const uint64_t flags = av_pix_fmt_desc_get(static_cast<AVPixelFormat>(frame.format))->flags;
  if ((flags & AV_PIX_FMT_FLAG_ALPHA) != 0 && (flags & AV_PIX_FMT_FLAG_PAL) == 0) {
    notices.emplace_back("its frames leave out its alpha channel");
  }
  return notices;
}

class FfmpegVideo final : public Video {
 public:
  FfmpegVideo(std::filesystem::path path, double fps) : path_(std::move(path)), fps_(fps) {
    Container container(path_);
    decoder_for(container.stream());
    check_dolby_vision(container);
    extent_ = extent_of(container, fps);
    tags_ = container.tags();
    turn_ = turn_of(container.side_data(AV_PKT_DATA_DISPLAYMATRIX));
  }

  [[nodiscard]] Extent extent() const override { return extent_; }

  Choice choose(const std::function<void()>& after_interval) override {
    Decoder decoder(path_);
    Sharpness sharpness;
    Choice choice;
    std::set<std::string> notices;
    double interval = 0;
    double best = 0;
    while (const Owned<AVFrame> frame = decoder.next()) {
      const double score = sharpness.of(*frame);
      const double own_interval = interval_at(decoder.seconds(), fps_);
      if (chosen_.empty() || own_interval != interval) {
        check_counts(decoder.number(), std::ssize(chosen_) + 1);
        after_interval();
      } else if (score > best) {
        chosen_.erase(std::prev(chosen_.end()));
      } else {
        continue;
      }
      chosen_[decoder.number()] = {decoder.seconds(), size_of(*frame, turn_)};
      interval = own_interval;
      best = score;
      std::ranges::move(notices_for(*frame), std::inserter(notices, notices.end()));
    }
    if (chosen_.empty()) {
      stop("damaged video: none of its frames can be shown");
    }
    for (const auto& [number, frame] : chosen_) {
      choice.numbers.push_back(number);
    }
    choice.notices.assign(notices.begin(), notices.end());
    return choice;
  }

  [[nodiscard]] Description describe(int64_t number) const override {
    return tool::describe(*origin_of(number));
  }

  Photo read(int64_t number) override {
    Photo photo;
    photo.pixels = picture_of(*decoded(number), turn_);
    photo.origin = origin_of(number);
    return photo;
  }

  void rest() override {
    const std::scoped_lock lock(mutex_);
    decoder_.reset();
    passed_.clear();
    failure_ = nullptr;
  }

 private:
  struct Chosen {
    double seconds;
    cv::Size size;
  };

  [[nodiscard]] std::shared_ptr<const Origin> origin_of(int64_t number) const {
    const Chosen& frame = chosen_.at(number);
    return new_origin(Format::kJpeg, frame.size, exif_of(tags_, frame.seconds), {});
  }

  Owned<AVFrame> decoded(int64_t number) {
    const std::scoped_lock lock(mutex_);
    if (auto waiting = passed_.extract(number)) {
      return std::move(waiting.mapped());
    }
    // Were each frame to try again from the start, the time would grow with the square of the
    // length.
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    try {
      return decode_up_to(number);
    } catch (const std::exception&) {
      decoder_.reset();
      failure_ = std::current_exception();
      throw;
    }
  }

  Owned<AVFrame> decode_up_to(int64_t number) {
    if (!decoder_ || decoder_->number() >= number) {
      decoder_.emplace(path_);
      passed_.clear();
    }
    while (Owned<AVFrame> frame = decoder_->next()) {
      const auto chosen = chosen_.find(decoder_->number());
      if (chosen == chosen_.end()) {
        continue;
      }
      if (chosen->second.size != size_of(*frame, turn_) ||
          chosen->second.seconds != decoder_->seconds()) {
        break;
      }
      if (chosen->first == number) {
        if (std::next(chosen) == chosen_.end()) {
          decoder_.reset();  // or a folder of many videos would hold a decoder for each
        }
        return frame;
      }
      passed_[chosen->first] = std::move(frame);
      if (std::ssize(passed_) > kMostAtOnce) {
        passed_.erase(passed_.begin());
      }
    }
    stop("the video changed while it was being read");
  }

  std::filesystem::path path_;
  double fps_;
  Extent extent_;
  VideoTags tags_;
  Turn turn_;
  std::map<int64_t, Chosen> chosen_;

  std::mutex mutex_;
  std::optional<Decoder> decoder_;
  // Threads do not arrive in the order in which they set out. These wait for the late ones.
  std::map<int64_t, Owned<AVFrame>> passed_;
  std::exception_ptr failure_;
};

}  // namespace
}  // namespace onepass::tool

void onepass_open_video(const std::filesystem::path& path, double fps,
                        std::shared_ptr<onepass::tool::Video>& video) {
  video = std::make_shared<onepass::tool::FfmpegVideo>(path, fps);
}
