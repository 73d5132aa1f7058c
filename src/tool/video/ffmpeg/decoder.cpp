#include "tool/video/ffmpeg/decoder.h"

#include <algorithm>
#include <opencv2/core/utility.hpp>

#include "tool/video/ffmpeg/complaints.h"

namespace onepass::tool {
namespace {

// Some files say these things only in the container.
void complete(AVFrame& frame, const AVStream& stream) {
  const auto fill = [](auto& own, auto unspecified, auto other) {
    own = own == unspecified ? other : own;
  };
  const AVCodecParameters& declared = *stream.codecpar;
  fill(frame.color_range, AVCOL_RANGE_UNSPECIFIED, declared.color_range);
  fill(frame.colorspace, AVCOL_SPC_UNSPECIFIED, declared.color_space);
  fill(frame.color_primaries, AVCOL_PRI_UNSPECIFIED, declared.color_primaries);
  fill(frame.color_trc, AVCOL_TRC_UNSPECIFIED, declared.color_trc);
  if (stream.sample_aspect_ratio.num > 0) {
    frame.sample_aspect_ratio = stream.sample_aspect_ratio;
  }
}

}  // namespace

const AVCodec& decoder_for(const AVStream& stream) {
  const AVCodec* decoder = avcodec_find_decoder(stream.codecpar->codec_id);
  if (decoder == nullptr || decoder->type != AVMEDIA_TYPE_VIDEO) {
    stop("unsupported video: FFmpeg ", av_version_info(), " has no decoder for its codec");
  }
  return *decoder;
}

Decoder::Decoder(const std::filesystem::path& path)
    : container_(path), codec_(owned(avcodec_alloc_context3(&decoder_for(container_.stream())))) {
  constexpr int kMostThreads = 8;  // each holds frames of its own
  check(avcodec_parameters_to_context(codec_.get(), container_.stream().codecpar), "damaged video");
  codec_->pkt_timebase = container_.stream().time_base;
  codec_->max_pixels = kMaxFramePixels;
  // H.264's decoder would stop at a sound video too, if it was trimmed and so names earlier frames.
  const bool stops_at_errors = codec_->codec_id != AV_CODEC_ID_H264;
  codec_->err_recognition = AV_EF_CRCCHECK | (stops_at_errors ? AV_EF_EXPLODE : 0);
  listen_to(*codec_, has_concealed_);
  codec_->thread_count = std::clamp(cv::getNumThreads(), 1, kMostThreads);
  // FFmpeg otherwise keeps a part of the left margin, to align the rows.
  codec_->flags |= AV_CODEC_FLAG_UNALIGNED;
  check(avcodec_open2(codec_.get(), nullptr, nullptr), "damaged or unsupported video");
}

void Decoder::check_decoding(int status) const {
  check(status, "damaged or unsupported video, near frame ", number_ + 1);
}

void Decoder::keep_time(const AVFrame& frame) {
  constexpr double kUsualPeriod = 1.0 / 25;
  if (frame.best_effort_timestamp == AV_NOPTS_VALUE) {
    const AVRational rate = codec_->framerate;
    const double period = rate.num > 0 && rate.den > 0 ? 1 / av_q2d(rate) : kUsualPeriod;
    seconds_ += number_ > 1 ? period : 0;
    return;
  }
  const double time =
      static_cast<double>(frame.best_effort_timestamp) * av_q2d(container_.stream().time_base);
  start_ = number_ == 1 ? time : start_;
  seconds_ = time - start_;
}

Owned<AVFrame> Decoder::next() {
  Owned<AVFrame> frame = owned(av_frame_alloc());
  int status = 0;
  while ((status = avcodec_receive_frame(codec_.get(), frame.get())) == AVERROR(EAGAIN)) {
    check_decoding(avcodec_send_packet(codec_.get(), container_.next().get()));
  }
  if (has_concealed_ || frame->decode_error_flags != 0 ||
      (frame->flags & AV_FRAME_FLAG_CORRUPT) != 0) {
    check_decoding(AVERROR_INVALIDDATA);
  }
  if (status == AVERROR_EOF) {
    return nullptr;
  }
  check_decoding(status);
  ++number_;
  keep_time(*frame);
  complete(*frame, container_.stream());
  return frame;
}

}  // namespace onepass::tool
