// Through libjpeg: OpenCV accepts a truncated file, and forgets the subsampling and the tables.
#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/multi_picture.h"

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

constexpr int kLeastQuality = 95;
constexpr size_t kSegmentLimit = 65533;
constexpr auto kExifPrefix = "Exif\0\0"sv;
constexpr auto kXmpPrefix = "http://ns.adobe.com/xap/1.0/\0"sv;

struct Segment {
  int marker;
  std::string data;
};

struct Component {
  int across;
  int down;
  std::array<UINT16, DCTSIZE2> steps;
};

struct Settings {
  std::vector<Segment> segments;
  std::vector<Component> components;  // none after a conversion from CMYK
  bool is_rgb = false;                // as opposed to YCbCr
  bool is_progressive = false;
  std::string trailer;  // whatever follows the picture: a gain map, a preview or a video
  std::string index;    // of the pictures in the trailer; it is among the segments too
  IndexPlace index_place{};
};

std::string last_message(j_common_ptr codec) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  codec->err->format_message(codec, text.data());
  return text.data();
}

// libjpeg expects this not to return, and holds nothing that jpeg_destroy would not free.
[[noreturn]] void fail(j_common_ptr codec) {
  throw std::runtime_error((codec->is_decompressor != 0 ? "damaged or unsupported JPEG: " : "") +
                           last_message(codec));
}

// libjpeg calls it only a warning when it has to make pixels up.
void on_message(j_common_ptr codec, int level) {
  if (level >= 0) {
    return;
  }
  switch (codec->err->msg_code) {
    case JWRN_ADOBE_XFORM:
    case JWRN_JFIF_MAJOR:
    case JWRN_NOT_SEQUENTIAL:
    case JWRN_BOGUS_ICC:  // its segments are then copied as they are
      return;
    case JWRN_EXTRANEOUS_DATA:
      if (codec->err->num_warnings++ == 0) {
        static_cast<Notices*>(codec->client_data)
            ->push_back("may be damaged (" + last_message(codec) + ")");
      }
      return;
    default:
      fail(codec);
  }
}

template <typename Struct>
struct Coder : Struct {
  explicit Coder(Notices& notices) : Struct{} {
    this->err = jpeg_std_error(&errors);
    this->client_data = &notices;
    errors.error_exit = fail;
    errors.emit_message = on_message;
  }
  Coder(const Coder&) = delete;
  Coder& operator=(const Coder&) = delete;
  ~Coder() { jpeg_destroy(reinterpret_cast<j_common_ptr>(static_cast<Struct*>(this))); }

  jpeg_error_mgr errors{};
};

// jpeg_mem_dest would cost a copy, and loses track of its buffer after an error.
struct Destination : jpeg_destination_mgr {
  Destination() : jpeg_destination_mgr{} {
    init_destination = [](j_compress_ptr jpeg) { grow(jpeg); };
    empty_output_buffer = grow;
    term_destination = [](j_compress_ptr jpeg) {
      auto& self = *static_cast<Destination*>(jpeg->dest);
      self.bytes.resize(self.bytes.size() - self.free_in_buffer);
    };
  }

  static boolean grow(j_compress_ptr jpeg) {
    auto& self = *static_cast<Destination*>(jpeg->dest);
    self.free_in_buffer = size_t{1} << 18;
    self.bytes.resize(self.bytes.size() + self.free_in_buffer);
    self.next_output_byte = &self.bytes[self.bytes.size() - self.free_in_buffer];
    return TRUE;
  }

  Bytes bytes;
};

void read_segments(jpeg_decompress_struct& jpeg, Origin& origin, Settings& settings,
                   Notices& notices) {
  for (const auto* saved = jpeg.marker_list; saved != nullptr; saved = saved->next) {
    const std::string_view data = text_of({saved->data, saved->data_length});
    const auto is = [&](int application, std::string_view prefix) {
      return saved->marker == JPEG_APP0 + application && data.starts_with(prefix);
    };
    const bool is_written_anew =
        is(14, "Adobe") || (is(2, "ICC_PROFILE") && !origin.metadata.profile.empty());
    if (is(1, kExifPrefix) && origin.metadata.exif_block.empty()) {
      read_exif_block(data, origin.metadata);
    } else if (is(1, kXmpPrefix) && origin.metadata.xmp.empty()) {
      origin.metadata.xmp = data.substr(kXmpPrefix.size());
    } else if (!is_written_anew) {
      settings.segments.push_back({saved->marker, std::string(data)});
      if (is(11, "JP") && data.find("c2pa") != std::string_view::npos) {
        notices.emplace_back(kStaleCredentials);
      }
      if (saved->marker == JPEG_COM) {
        origin.unportable.insert("comments");
      } else if (is(13, "Photoshop")) {
        origin.unportable.insert("IPTC and Photoshop data");
      } else if (is(2, "MPF\0"sv)) {
        settings.index = data;
      } else if (!is(0, "JF")) {
        origin.unportable.insert("application segments");
      } else if (jpeg.density_unit != 0) {
        origin.unportable.insert("JFIF resolution");
      }
    }
  }
}

void read_trailer(std::string_view file, size_t picture_end, Origin& origin, Settings& settings) {
  settings.trailer = file.substr(picture_end);
  if (settings.trailer.find_first_not_of("\0\xff\r\n"sv) == std::string::npos) {
    settings.index.clear();  // an editor has dropped what it listed
    return;
  }
  origin.unportable.insert("the gain map, preview or video after the picture");
  if (settings.index.empty()) {
    return;
  }
  settings.index_place = {file.find(settings.index), picture_end};
  try {
    if (lists_further_views(settings.index)) {
      origin.unkeepable.insert("match with the further views that it holds");
    }
  } catch (const std::out_of_range&) {
    origin.unkeepable.insert("further pictures, whose index is damaged");
  }
}

// Videos are found from the end of the file, and so need no change.
void append_trailer(Bytes& file, const Settings& settings) {
  if (!settings.index.empty()) {
    const IndexPlace place{text_of(file).find(settings.index), file.size()};
    std::ranges::copy(moved_index(settings.index, settings.index_place, place),
                      &file.at(place.start));
  }
  file.insert(file.end(), settings.trailer.begin(), settings.trailer.end());
}

std::string read_profile(jpeg_decompress_struct& jpeg) {
  JOCTET* data = nullptr;
  unsigned size = 0;
  jpeg_read_icc_profile(&jpeg, &data, &size);
  const std::unique_ptr<JOCTET, decltype(&std::free)> owner(data, std::free);
  return std::string(text_of({data, size}));
}

std::vector<Component> components_of(const jpeg_decompress_struct& jpeg) {
  std::vector<Component> components;
  for (const auto& stored : std::span(jpeg.comp_info, jpeg.num_components)) {
    if (stored.quant_table == nullptr) {
      throw std::runtime_error("damaged JPEG: a colour component has no data");
    }
    components.push_back(
        {stored.h_samp_factor, stored.v_samp_factor, std::to_array(stored.quant_table->quantval)});
  }
  return components;
}

// JPEG files store inks inverted, as Photoshop does.
cv::Mat rgb_of_inks(const cv::Mat& inks) {
  std::vector<cv::Mat> planes;
  cv::split(inks, planes);
  for (int c = 0; c < 3; ++c) {
    cv::multiply(planes[c], planes[3], planes[c], 1.0 / 255);
  }
  cv::Mat rgb;
  cv::merge(planes.data(), 3, rgb);
  return rgb;
}

void match_components(jpeg_compress_struct& jpeg, const std::vector<Component>& components) {
  const bool are_known = std::ssize(components) == jpeg.num_components;
  std::vector<std::array<UINT16, DCTSIZE2>> tables;
  for (int c = 0; c < jpeg.num_components; ++c) {
    auto& component = jpeg.comp_info[c];
    auto steps = std::to_array(jpeg.quant_tbl_ptrs[component.quant_tbl_no]->quantval);
    component.h_samp_factor = are_known ? components[c].across : 1;
    component.v_samp_factor = are_known ? components[c].down : 1;
    for (size_t i = 0; are_known && i < steps.size(); ++i) {
      steps[i] = std::clamp<UINT16>(components[c].steps[i], 1, steps[i]);
    }
    if (tables.empty() || tables.back() != steps) {
      tables.push_back(steps);
    }
    component.quant_tbl_no = static_cast<int>(tables.size()) - 1;
  }
  for (int slot = 0; const auto& steps : tables) {
    std::array<unsigned, DCTSIZE2> wide{};
    std::ranges::copy(steps, wide.begin());
    jpeg_add_quant_table(&jpeg, slot++, wide.data(), 100, TRUE);
  }
}

void write_segments(jpeg_compress_struct& jpeg, const Output& output, Notices& notices) {
  const auto write = [&](int marker, const std::string& data) {
    jpeg_write_marker(&jpeg, marker, bytes_of(data), data.size());
  };
  const auto copy_segments = [&](bool jfif) {
    for (const Segment& segment : output.settings<Settings>().segments) {
      if ((segment.marker == JPEG_APP0) == jfif) {
        write(segment.marker, segment.data);
      }
    }
  };
  const Metadata& metadata = output.metadata;
  const std::string& operation = output.encoding.operation;
  copy_segments(true);
  write(JPEG_APP0 + 1, std::string(kExifPrefix) + marked_exif(metadata, operation, notices,
                                                              kSegmentLimit - kExifPrefix.size()));
  if (kXmpPrefix.size() + metadata.xmp.size() > kSegmentLimit) {
    throw std::runtime_error("its XMP is full, so what this run changes cannot be recorded");
  }
  write(JPEG_APP0 + 1, std::string(kXmpPrefix) + metadata.xmp);
  if (!metadata.profile.empty()) {
    jpeg_write_icc_profile(&jpeg, bytes_of(metadata.profile), metadata.profile.size());
  }
  copy_segments(false);
}

}  // namespace

cv::Mat read_jpeg(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  Coder<jpeg_decompress_struct> jpeg(notices);
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, bytes_of(file), file.size());
  jpeg_save_markers(&jpeg, JPEG_COM, 0xffff);
  for (int application = 0; application < 16; ++application) {
    jpeg_save_markers(&jpeg, JPEG_APP0 + application, 0xffff);
  }
  jpeg_read_header(&jpeg, TRUE);
  origin.size = checked_size(jpeg.image_width, jpeg.image_height);
  if (jpeg.out_color_space == JCS_UNKNOWN) {
    throw std::runtime_error("unsupported JPEG: it is not grey, RGB or CMYK");
  }
  Settings settings;
  if (extent == Extent::kHeader) {
    origin.metadata.profile = read_profile(jpeg);
    read_segments(jpeg, origin, settings, notices);
    return {};
  }

  jpeg_start_decompress(&jpeg);
  cv::Mat samples(origin.size, CV_8UC(jpeg.output_components));
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = samples.ptr(static_cast<int>(jpeg.output_scanline));
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  while (jpeg_input_complete(&jpeg) == FALSE) {
    jpeg_consume_input(&jpeg);  // segments may follow the pixels
  }
  origin.metadata.profile = read_profile(jpeg);
  read_segments(jpeg, origin, settings, notices);
  read_trailer(file, file.size() - jpeg.src->bytes_in_buffer, origin, settings);
  if (jpeg.out_color_space == JCS_CMYK) {
    notices.emplace_back("CMYK became RGB");
    if (!origin.metadata.profile.empty()) {
      origin.unkeepable.insert("CMYK profile");
    }
    samples = rgb_of_inks(samples);
  } else {
    settings.components = components_of(jpeg);
  }
  settings.is_rgb = jpeg.jpeg_color_space == JCS_RGB;
  settings.is_progressive = jpeg.progressive_mode != FALSE;
  origin.settings = std::move(settings);
  return samples;
}

Bytes write_jpeg(const Output& output, Notices& notices) {
  const cv::Mat& samples = output.samples;
  if (has_alpha(samples)) {
    throw std::invalid_argument("JPEG cannot hold alpha");
  }
  const auto& settings = output.settings<Settings>();
  Destination destination;
  destination.bytes.reserve(samples.total());  // pages that are never written cost nothing
  Coder<jpeg_compress_struct> jpeg(notices);
  jpeg_create_compress(&jpeg);
  jpeg.dest = &destination;
  jpeg.image_width = samples.cols;
  jpeg.image_height = samples.rows;
  jpeg.input_components = samples.channels();
  jpeg.in_color_space = samples.channels() == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&jpeg);
  if (settings.is_rgb && samples.channels() == 3) {
    jpeg_set_colorspace(&jpeg, JCS_RGB);
  }
  jpeg.write_JFIF_header = FALSE;  // the origin's is copied
  jpeg_set_quality(&jpeg, kLeastQuality, TRUE);
  match_components(jpeg, settings.components);
  if (settings.is_progressive) {
    jpeg_simple_progression(&jpeg);
  }
  jpeg_start_compress(&jpeg, TRUE);
  write_segments(jpeg, output, notices);
  for (int y = 0; y < samples.rows; ++y) {
    auto* row = const_cast<JSAMPROW>(samples.ptr(y));
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  append_trailer(destination.bytes, settings);
  return std::move(destination.bytes);
}

}  // namespace onepass::tool
