// Through libjpeg: OpenCV accepts a truncated file, and forgets the subsampling and the tables.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/libjpeg.h"
#include "tool/files/multi_picture.h"
#include "tool/files/previews.h"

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
      if (read_exif_block(data, origin.metadata)) {
        continue;
      }
      notices.emplace_back("its EXIF is damaged, and was copied as it is");
    }
    if (is(1, kXmpPrefix) && origin.metadata.xmp.empty()) {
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
void append_trailer(Bytes& file, const Settings& settings, const cv::Mat& samples) {
  std::string trailer = settings.trailer;
  if (!settings.index.empty()) {
    const IndexPlace place{text_of(file).find(settings.index), file.size()};
    std::ranges::copy(moved_index(settings.index, settings.index_place, place),
                      &file.at(place.start));
    for (const auto preview : previews_in(trailer, settings.index, settings.index_place)) {
      renew_preview(preview, samples);
    }
  }
  file.insert(file.end(), trailer.begin(), trailer.end());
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

std::string with_new_thumbnail(Segment segment, const cv::Mat& samples) {
  constexpr auto kJfifThumbnail = "JFXX\0\x10"sv;
  if (segment.marker == JPEG_APP0 && segment.data.starts_with(kJfifThumbnail)) {
    renew_preview(std::span(segment.data).subspan(kJfifThumbnail.size()), samples);
  } else if (segment.marker == JPEG_APP0 + 13) {
    renew_photoshop_thumbnail(segment.data, samples);
  }
  return std::move(segment.data);
}

void write_segments(jpeg_compress_struct& jpeg, const Output& output, Notices& notices) {
  const auto write = [&](int marker, const std::string& data) {
    jpeg_write_marker(&jpeg, marker, bytes_of(data), data.size());
  };
  const auto copy_segments = [&](bool jfif) {
    for (const Segment& segment : output.settings<Settings>().segments) {
      if ((segment.marker == JPEG_APP0) == jfif) {
        write(segment.marker, with_new_thumbnail(segment, output.samples));
      }
    }
  };
  const Metadata& metadata = output.metadata;
  copy_segments(true);
  std::string exif = marked_exif(output);
  if (kExifPrefix.size() + exif.size() > kSegmentLimit) {
    exif = metadata.exif_block;
    notices.emplace_back("its EXIF is full, so only its XMP names this tool");
  }
  write(JPEG_APP0 + 1, std::string(kExifPrefix) + exif);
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
  JpegCoder<jpeg_decompress_struct> jpeg(notices);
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
  JpegDestination destination;
  destination.bytes.reserve(samples.total());  // pages that are never written cost nothing
  JpegCoder<jpeg_compress_struct> jpeg(notices);
  prepare(jpeg, destination, samples);
  if (settings.is_rgb && samples.channels() == 3) {
    jpeg_set_colorspace(&jpeg, JCS_RGB);
  }
  jpeg_set_quality(&jpeg, kLeastQuality, TRUE);
  match_components(jpeg, settings.components);
  if (settings.is_progressive) {
    jpeg_simple_progression(&jpeg);
  }
  jpeg_start_compress(&jpeg, TRUE);
  write_segments(jpeg, output, notices);
  finish(jpeg, samples);
  append_trailer(destination.bytes, settings, samples);
  return std::move(destination.bytes);
}

}  // namespace onepass::tool
