#include "tool/file_kinds.h"

#include <string_view>

#include "tool/files/photo.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

constexpr std::string_view kVideos =
    " .mp4 .m4v .mov .qt .3gp .3g2 .insv .360 .mkv .webm .avi .mts .m2ts .m2t .ts .mpg .mpeg .vob"
    " .mod .tod .wmv .asf .flv .mxf .dv .ogv .y4m .h264 .h265 .hevc .braw .r3d .crm ";

constexpr std::string_view kOtherPictures =
    " .gif .bmp .dib .jxl .psd .psb .xcf .jp2 .j2k .jpf .jpx .jxr .wdp .tga .pcx .ppm .pgm .pbm"
    " .pnm .pam .pfm .hdr .dpx .cin .dds .qoi .sgi .fits .fit .apng .mpo .jps .insp .raw .x3f"
    " .gpr ";

bool is_among(std::string_view extensions, const std::filesystem::path& name) {
  const std::string extension = lower_case(name.extension());
  return extensions.find(" " + extension + " ") != std::string_view::npos;
}

}  // namespace

bool is_video_name(const std::filesystem::path& name) { return is_among(kVideos, name); }

bool is_picture_name(const std::filesystem::path& name) {
  return format_of_name(name) || is_video_name(name) || is_among(kOtherPictures, name);
}

}  // namespace onepass::tool
