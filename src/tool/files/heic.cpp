// HEIC's pixels, through libheif.
#include <libheif/heif.h>

#include <array>
#include <mutex>
#include <set>
#include <stdexcept>

#include "tool/files/heif.h"
#include "tool/files/hevc.h"

namespace onepass::tool {
namespace {

using heif::Chroma;
using heif::Colour;
using heif::Sampling;

constexpr int kQuality = 70;

template <typename Object, auto kRelease>
using Owned = std::unique_ptr<Object, decltype([](Object* object) { kRelease(object); })>;
using Context = Owned<heif_context, heif_context_free>;
using Image = Owned<heif_image, heif_image_release>;

void require_memory(heif_error error) {
  if (error.code == heif_error_Memory_allocation_error &&
      error.subcode != heif_suberror_Security_limit_exceeded) {
    throw std::bad_alloc();
  }
}

void require_read(heif_error error) {
  require_memory(error);
  if (error.code != heif_error_Ok) {
    heif::fail(printable(error.message));
  }
}

void require(heif_error error) {
  require_memory(error);
  if (error.code != heif_error_Ok) {
    throw std::runtime_error("libheif could not encode it: " + printable(error.message));
  }
}

void start_library() {
  static const struct Library {
    Library() { heif_init(nullptr); }
    ~Library() { heif_deinit(); }
  } library;
}

constexpr std::array kRgbChannels{heif_channel_R, heif_channel_G, heif_channel_B};

cv::Mat plane_of(heif_image* image, heif_channel channel) {
  int stride = 0;
  uint8_t* data = heif_image_get_plane(image, channel, &stride);
  if (data == nullptr) {
    heif::fail("a colour component has no data");
  }
  const bool is_wide = heif_image_get_bits_per_pixel_range(image, channel) > 8;
  return {heif_image_get_height(image, channel), heif_image_get_width(image, channel),
          is_wide ? CV_16U : CV_8U, data, static_cast<size_t>(stride)};
}

Sampling sampling_of(std::string_view settings) {
  heif::Fields fields(settings);
  fields.bytes(16);
  const auto chroma = static_cast<Chroma>(fields.number(1) & 3);
  return {8 + static_cast<int>(fields.number(1) & 7), chroma};
}

cv::Mat decode(const heif::Container& container, Sampling sampling, cv::Size tile,
               Colour& /*colour*/) {
  for (const auto& [id, item] : container.items) {
    if (item.type == "hvc1") {
      require_hevc_within(container.property(id, "hvcC"), item.data(), tile);
    }
  }
  start_library();
  const std::string file = container.bytes();
  const Context context(heif_context_alloc());
  heif_context_set_max_decoding_threads(context.get(), 0);
  require_read(
      heif_context_read_from_memory_without_copy(context.get(), file.data(), file.size(), nullptr));
  heif_image_handle* handle = nullptr;
  require_read(heif_context_get_primary_image_handle(context.get(), &handle));
  const Owned<heif_image_handle, heif_image_handle_release> handle_owner(handle);
  heif_image* image = nullptr;
  require_read(heif_decode_image(handle, &image, heif_colorspace_RGB, heif_chroma_444, nullptr));
  const Image image_owner(image);
  if (heif_image_get_bits_per_pixel_range(image, heif_channel_G) != sampling.bits) {
    heif::fail("its samples are not of the depth that its header says");
  }
  if (sampling.chroma == Chroma::kGrey) {
    return plane_of(image, heif_channel_G).clone();
  }
  std::vector<cv::Mat> planes(kRgbChannels.size());
  std::ranges::transform(kRgbChannels, planes.begin(),
                         [&](heif_channel channel) { return plane_of(image, channel); });
  cv::Mat samples;
  cv::merge(planes, samples);
  return samples;
}

// libheif would pad any other size.
bool can_encode(cv::Size size) {
  start_library();
  return std::min(size.width, size.height) >= 64 && size.width % 2 == 0 && size.height % 2 == 0 &&
         heif_have_encoder_for_format(heif_compression_HEVC) != 0;
}

Image image_of(const cv::Mat& samples, int bits, bool is_full_range) {
  const bool is_grey = samples.channels() == 1;
  heif_image* image = nullptr;
  require(heif_image_create(samples.cols, samples.rows,
                            is_grey ? heif_colorspace_monochrome : heif_colorspace_RGB,
                            is_grey ? heif_chroma_monochrome : heif_chroma_444, &image));
  Image owner(image);
  for (int c = 0; c < samples.channels(); ++c) {
    const heif_channel channel = is_grey ? heif_channel_Y : kRgbChannels.at(c);
    require(heif_image_add_plane(image, channel, samples.cols, samples.rows, bits));
    const cv::Mat plane = plane_of(image, channel);
    cv::extractChannel(samples, plane, c);
    if (is_grey && !is_full_range) {  // libheif narrows only what it converts from RGB
      plane.convertTo(plane, -1, 219.0 / 255, 16 << (bits - 8));
    }
  }
  return owner;
}

std::string encode_now(const cv::Mat& samples, Sampling sampling, const Colour& colour) {
  const Context context(heif_context_alloc());
  heif_encoder* encoder = nullptr;
  require(heif_context_get_encoder_for_format(context.get(), heif_compression_HEVC, &encoder));
  const Owned<heif_encoder, heif_encoder_release> encoder_owner(encoder);
  require(heif_encoder_set_lossy_quality(encoder, kQuality));
  require(heif_encoder_set_lossless(encoder, static_cast<int>(colour.matrix == 0)));
  constexpr std::array kChromaNames{"420", "420", "422", "444"};
  const std::vector<std::pair<const char*, const char*>> parameters{
      {"chroma", kChromaNames.at(static_cast<size_t>(sampling.chroma))},
      {"preset", "ultrafast"},
      {"tune", "psnr"},
      {"tu-intra-depth", "1"},
      {"x265:pools", "none"},  // the tool has a thread for each photo
      {"x265:frame-threads", "1"}};
  for (const auto& [name, value] : parameters) {
    require(heif_encoder_set_parameter(encoder, name, value));
  }

  const Owned<heif_color_profile_nclx, heif_nclx_color_profile_free> codes(
      heif_nclx_color_profile_alloc());
  // Each of these takes a code that it does not know as unspecified.
  heif_nclx_color_profile_set_color_primaries(codes.get(), colour.primaries);
  heif_nclx_color_profile_set_transfer_characteristics(codes.get(), colour.transfer);
  heif_nclx_color_profile_set_matrix_coefficients(codes.get(), colour.matrix);
  codes->full_range_flag = static_cast<uint8_t>(colour.is_full_range);
  const Image image = image_of(samples, sampling.bits, colour.is_full_range);
  require(heif_image_set_nclx_color_profile(image.get(), codes.get()));
  const Owned<heif_encoding_options, heif_encoding_options_free> options(
      heif_encoding_options_alloc());
  options->output_nclx_profile = codes.get();
  require(heif_context_encode_image(context.get(), image.get(), encoder, options.get(), nullptr));

  std::string file;
  heif_writer writer{1, [](heif_context*, const void* data, size_t size, void* target) {
                       static_cast<std::string*>(target)->append(static_cast<const char*>(data),
                                                                 size);
                       return heif_error{heif_error_Ok, heif_suberror_Unspecified, ""};
                     }};
  require(heif_context_write(context.get(), &writer, &file));
  return file;
}

// x265 fills its global tables, for each depth, without a lock when it first runs.
std::string encode(const cv::Mat& samples, Sampling sampling, const Colour& colour) {
  static std::mutex mutex;
  static std::set<int> started;
  {
    const std::scoped_lock lock(mutex);
    if (started.insert(sampling.bits).second) {
      encode_now(cv::Mat::zeros(64, 64, samples.type()), sampling, colour);
    }
  }
  return encode_now(samples, sampling, colour);
}

constexpr heif::Compression kHevc{"hvc1", "hvcC", sampling_of, decode, can_encode, encode};

}  // namespace

cv::Mat read_heic(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  return heif::read(kHevc, file, extent, origin, notices);
}

Bytes write_heic(const Output& output, Notices& /*notices*/) { return heif::write(kHevc, output); }

}  // namespace onepass::tool
