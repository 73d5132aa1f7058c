// Pixels through libpng: OpenCV turns grey with alpha into RGBA, and lets libpng print. The other
// chunks are handled here, since libpng reaches those after the pixels only by decoding them,
// and Exiv2 0.27 does not write eXIf.
#include <png.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <sstream>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/profiles.h"

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

constexpr size_t kInflatedLimit = size_t{64} << 20;
constexpr auto kXmpKeyword = "XML:com.adobe.xmp"sv;

// One that is copied without being understood.
struct Chunk {
  std::string name;
  std::string data;
};

struct Settings {
  std::vector<Chunk> chunks;
  int bits = 0;  // of a sample; 0 for a palette
  bool is_interlaced = false;
  std::string palette;
  std::map<std::string, std::string> colour_chunks;  // they are among `chunks` too
  std::vector<size_t> background;                    // grey or RGB, out of 65535
  std::string trailer;
};

bool describes_colour(std::string_view name) {
  return is_one_of(name, {"gAMA", "cHRM", "sRGB", "cICP", "mDCV", "cLLI"});
}

// libpng expects this not to return, and holds nothing that its destroy functions would not free.
[[noreturn]] void fail(png_structp /*png*/, const char* message) {
  throw std::runtime_error(std::string("damaged PNG: ") + message);
}

void ignore(png_structp /*png*/, const char* /*message*/) {}

struct Coder {
  explicit Coder(bool writes)
      : writes(writes),
        png((writes ? png_create_write_struct : png_create_read_struct)(PNG_LIBPNG_VER_STRING,
                                                                        nullptr, fail, ignore)),
        info(png_create_info_struct(png)) {
    if (info == nullptr) {
      throw std::bad_alloc();
    }
    png_set_user_limits(png, kMaxPixels, kMaxPixels);
  }
  Coder(const Coder&) = delete;
  Coder& operator=(const Coder&) = delete;
  ~Coder() {
    writes ? png_destroy_write_struct(&png, &info) : png_destroy_read_struct(&png, &info, nullptr);
  }

  bool writes;
  png_structp png;
  png_infop info;
};

std::vector<png_bytep> rows_of(const cv::Mat& samples) {
  std::vector<png_bytep> rows(samples.rows);
  for (int y = 0; y < samples.rows; ++y) {
    rows[y] = const_cast<png_bytep>(samples.ptr(y));
  }
  return rows;
}

std::string inflated(std::string_view packed) {
  for (size_t room = size_t{1} << 16; room <= kInflatedLimit; room *= 4) {
    Bytes data(room);
    uLongf size = room;
    const int status = uncompress(data.data(), &size, bytes_of(packed), packed.size());
    if (status == Z_OK) {
      return std::string(text_of({data.data(), size}));
    }
    if (status != Z_BUF_ERROR) {
      break;
    }
  }
  throw std::invalid_argument("cannot be inflated");
}

std::string deflated(std::string_view data) {
  uLongf size = compressBound(data.size());
  Bytes packed(size);
  if (compress(packed.data(), &size, bytes_of(data), data.size()) != Z_OK) {
    throw std::bad_alloc();
  }
  return std::string(text_of({packed.data(), size}));
}

std::string_view after_null(std::string_view data) { return data.substr(data.find('\0') + 1); }

std::string text_in(std::string_view name, std::string_view data) {
  const std::string_view rest = after_null(data);
  if (name == "iTXt") {
    const std::string_view text = after_null(after_null(rest.substr(2)));
    return rest[0] != 0 ? inflated(text) : std::string(text);
  }
  return name == "tEXt" ? std::string(rest) : inflated(rest.substr(1));
}

// How ImageMagick and Exiv2 store EXIF in text: a name, a length, and lines of hexadecimal.
std::string raw_profile_in(const std::string& text) {
  std::istringstream words(text);
  std::string word;
  std::string data;
  words >> word >> word;
  while (words >> word) {
    data += from_hex(word);
  }
  return data;
}

std::vector<size_t> background_in(std::string_view data, const Settings& settings) {
  std::vector<size_t> colour;
  if (settings.bits == 0) {
    for (size_t c = 0; c < 3; ++c) {
      const size_t place = 3 * load_integer(data, 0, 1, Endian::kBig) + c;
      colour.push_back(257 * load_integer(settings.palette, place, 1, Endian::kBig));
    }
    return colour;
  }
  const size_t white = (size_t{1} << std::clamp(settings.bits, 1, 16)) - 1;
  for (size_t at = 0; at < data.size(); at += 2) {
    colour.push_back(load_integer(data, at, 2, Endian::kBig) * 65535 / white);
  }
  return colour;
}

void read_exif(std::string_view block, Metadata& metadata) {
  if (!block.empty() && !read_exif_block(block, metadata)) {
    throw std::invalid_argument("not EXIF");
  }
}

void read_ancillary(std::string_view name, std::string_view data, Origin& origin,
                    Settings& settings, Notices& notices) {
  const bool is_text = is_one_of(name, {"tEXt", "zTXt", "iTXt"});
  const std::string_view keyword = is_text ? data.substr(0, data.find('\0')) : "";
  const bool is_safe_to_copy = (name[3] & 0x20) != 0;
  Metadata& metadata = origin.metadata;
  if (name == "eXIf") {
    read_exif(data, metadata);  // in place of any from a text chunk, which is older
  } else if (name == "iCCP") {
    metadata.profile = text_in(name, data);
  } else if (keyword == kXmpKeyword && metadata.xmp.empty()) {
    metadata.xmp = text_in(name, data);
  } else if (is_one_of(keyword, {"Raw profile type exif", "Raw profile type APP1"}) &&
             metadata.exif_block.empty()) {
    read_exif(raw_profile_in(text_in(name, data)), metadata);
  } else if (name == "bKGD") {
    settings.background = background_in(data, settings);
    origin.unportable.insert("background colour");
  } else if (name == "acTL") {
    throw std::runtime_error("animated PNG is not supported");
  } else if (is_safe_to_copy || describes_colour(name) ||
             is_one_of(name, {"tIME", "sCAL", "sTER", "sPLT", "caBX"})) {
    if (name == "caBX") {
      notices.emplace_back(kStaleCredentials);
    }
    if (describes_colour(name)) {
      settings.colour_chunks.emplace(name, data);
    }
    settings.chunks.push_back({std::string(name), std::string(data)});
    origin.unportable.insert(is_text ? "text" : printable(name));
  } else if (!is_one_of(name, {"sBIT", "hIST", "iDOT"})) {  // these only describe the old samples
    origin.unkeepable.insert(printable(name) + " chunk, which depends on the old pixels");
  }
}

Settings read_chunks(std::string_view file, Origin& origin, Notices& notices) {
  if (file.size() < 33 || file.substr(12, 4) != "IHDR") {
    fail(nullptr, "it has no header");
  }
  const auto side = [&](size_t at) {
    return static_cast<int64_t>(load_integer(file, at, 4, Endian::kBig));
  };
  origin.size = checked_size(side(16), side(20));
  Settings settings;
  settings.bits = file[25] == PNG_COLOR_TYPE_PALETTE ? 0 : file[24];
  settings.is_interlaced = file[28] != 0;
  for (file.remove_prefix(8);;) {
    const size_t size = file.size() < 12 ? 0 : load_integer(file, 0, 4, Endian::kBig);
    if (size + 12 > file.size()) {
      fail(nullptr, "the file is truncated");
    }
    const std::string_view name = file.substr(4, 4);
    if (name == "IEND") {
      settings.trailer = file.substr(size + 12);
      if (!settings.trailer.empty()) {
        origin.unportable.insert("the data after the picture");
      }
      return settings;
    }
    if (name == "PLTE") {
      settings.palette = file.substr(8, size);
    }
    const bool is_ancillary = (name[0] & 0x20) != 0;
    try {
      if (is_ancillary && name != "tRNS") {
        if (crc32_z(0, bytes_of(name), size + 4) != load_integer(file, size + 8, 4, Endian::kBig)) {
          throw std::invalid_argument("wrong checksum");
        }
        read_ancillary(name, file.substr(8, size), origin, settings, notices);
      }
    } catch (const std::logic_error&) {
      origin.unkeepable.insert("damaged " + printable(name) + " chunk");
    }
    file.remove_prefix(size + 12);
  }
}

void write_chunks(png_structp png, const Output& output, int bits) {
  const auto write = [&](std::string_view name, const std::string& data) {
    png_write_chunk(png, bytes_of(name), bytes_of(data), data.size());
  };
  const Metadata& metadata = output.metadata;
  const auto& settings = output.settings<Settings>();
  if (!metadata.profile.empty()) {
    write("iCCP", std::string("ICC profile\0\0"sv) + deflated(metadata.profile));
  }
  write("eXIf", marked_exif(output));
  write("iTXt", std::string(kXmpKeyword) + std::string(5, '\0') + metadata.xmp);
  std::string background;
  for (const size_t value : settings.background) {
    background += stored_integer(bits == 16 ? value : (value + 128) / 257, 2, Endian::kBig);
  }
  if (!background.empty()) {
    write("bKGD", background);
  }
  for (const Chunk& chunk : settings.chunks) {
    if (output.encoding.keeps_profile || !describes_colour(chunk.name)) {
      write(chunk.name, chunk.data);
    }
  }
}

}  // namespace

cv::Mat read_png(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  Settings settings = read_chunks(file, origin, notices);
  origin.implied_profile = profile_of_png(settings.colour_chunks, !origin.metadata.profile.empty());
  if (settings.bits == 16 && origin.metadata.profile.empty()) {
    origin.white.reset();
  }
  origin.settings = std::move(settings);
  if (extent == Extent::kHeader) {
    return {};
  }
  const Coder coder(false);
  png_structp png = coder.png;
  png_set_read_fn(png, &file, [](png_structp reader, png_bytep data, size_t size) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reader));
    if (rest.copy(reinterpret_cast<char*>(data), size) != size) {
      fail(reader, "the file is truncated");
    }
    rest.remove_prefix(size);
  });
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // all ancillary but tRNS
  png_read_info(png, coder.info);
  const int bits = png_get_bit_depth(png, coder.info);
  if (png_get_color_type(png, coder.info) == PNG_COLOR_TYPE_PALETTE) {
    notices.emplace_back("its palette became RGB");
  } else if (bits < 8) {
    notices.push_back(std::to_string(bits) + "-bit grey became 8-bit");
  }
  if (png_get_valid(png, coder.info, PNG_INFO_tRNS) != 0) {
    notices.emplace_back("its transparent colours became an alpha channel");
  }
  png_set_expand(png);
  if constexpr (std::endian::native == std::endian::little) {
    png_set_swap(png);
  }
  png_set_interlace_handling(png);
  png_read_update_info(png, coder.info);
  cv::Mat samples(origin.size,
                  CV_MAKETYPE(bits == 16 ? CV_16U : CV_8U, png_get_channels(png, coder.info)));
  png_read_image(png, rows_of(samples).data());
  png_read_end(png, nullptr);
  return samples;
}

Bytes write_png(const Output& output, Notices& /*notices*/) {
  constexpr std::array kTypeByChannels{PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_GRAY_ALPHA,
                                       PNG_COLOR_TYPE_RGB, PNG_COLOR_TYPE_RGB_ALPHA};
  const cv::Mat& samples = output.samples;
  const int bits = samples.depth() == CV_16U ? 16 : 8;
  Bytes file;
  const Coder coder(true);
  png_structp png = coder.png;
  const auto append = [](png_structp writer, png_bytep data, size_t size) {
    auto& bytes = *static_cast<Bytes*>(png_get_io_ptr(writer));
    bytes.insert(bytes.end(), data, data + size);
  };
  png_set_write_fn(png, &file, append, [](png_structp) {});
  png_set_IHDR(png, coder.info, samples.cols, samples.rows, bits,
               kTypeByChannels.at(samples.channels() - 1),
               output.settings<Settings>().is_interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  // A photo's noise leaves few repeats, so searching for them costs much and saves little.
  png_set_filter(png, PNG_FILTER_TYPE_BASE, PNG_FILTER_PAETH);
  png_set_compression_strategy(png, Z_RLE);
  png_write_info(png, coder.info);
  write_chunks(png, output, bits);
  if constexpr (std::endian::native == std::endian::little) {
    png_set_swap(png);
  }
  png_write_image(png, rows_of(samples).data());
  png_write_end(png, nullptr);
  const std::string& trailer = output.settings<Settings>().trailer;
  file.insert(file.end(), trailer.begin(), trailer.end());
  return file;
}

}  // namespace onepass::tool
