// Through OpenEXR: OpenCV may have the codec turned off, and forgets half floats, windows,
// attributes and further channels.
#include <IexBaseExc.h>
#include <ImfChannelList.h>
#include <ImfFrameBuffer.h>
#include <ImfHeader.h>
#include <ImfIO.h>
#include <ImfInputFile.h>
#include <ImfOutputFile.h>
#include <ImfPreviewImage.h>
#include <ImfStringAttribute.h>
#include <ImfVersion.h>

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/previews.h"

namespace onepass::tool {
namespace {

using Planes = std::map<std::string, cv::Mat>;

// The format has no place for EXIF or XMP, so they go in text attributes, EXIF in hexadecimal.
constexpr const char* kExifAttribute = "onepass:exif";
constexpr const char* kXmpAttribute = "onepass:xmp";
constexpr const char* kSoftwareAttribute = "processingSoftware";

struct Settings {
  Imf::Header header;
  Planes other_channels;
};

class Source : public Imf::IStream {
 public:
  explicit Source(std::string_view file) : Imf::IStream("EXR"), file_(file) {}

  bool read(char* data, int size) override {
    if (size < 0 || at_ > file_.size() || file_.size() - at_ < static_cast<size_t>(size)) {
      throw Iex::InputExc("The file is truncated.");
    }
    at_ += file_.copy(data, size, at_);
    return at_ < file_.size();
  }
  uint64_t tellg() override { return at_; }
  void seekg(uint64_t at) override { at_ = at; }

 private:
  std::string_view file_;
  size_t at_ = 0;
};

class Sink : public Imf::OStream {
 public:
  explicit Sink(Bytes& file) : Imf::OStream("EXR"), file_(file) {}

  void write(const char* data, int size) override {
    file_.resize(std::max(file_.size(), at_ + size));
    std::copy_n(data, size, file_.data() + at_);
    at_ += size;
  }
  uint64_t tellp() override { return at_; }
  void seekp(uint64_t at) override { at_ = at; }

 private:
  Bytes& file_;
  size_t at_ = 0;
};

std::vector<std::string> channel_names(bool is_rgb, bool with_alpha) {
  auto names = is_rgb ? std::vector<std::string>{"R", "G", "B"} : std::vector<std::string>{"Y"};
  if (with_alpha) {
    names.emplace_back("A");
  }
  return names;
}

std::vector<std::string> picture_channels(const Imf::ChannelList& channels) {
  const auto has = [&](const char* name) { return channels.findChannel(name) != nullptr; };
  for (auto channel = channels.begin(); channel != channels.end(); ++channel) {
    if (channel.channel().xSampling != 1 || channel.channel().ySampling != 1) {
      throw std::runtime_error("EXR with subsampled channels is not supported");
    }
  }
  auto names = channel_names(!has("Y") || has("R") || has("RY"), has("A"));
  for (const std::string& name : names) {
    if (!has(name.c_str()) || channels[name].type == Imf::UINT) {
      throw std::runtime_error("unsupported EXR: it has no floating-point R, G and B, or Y");
    }
  }
  return names;
}

Imf::FrameBuffer frame_of(const Planes& planes, const Imf::Header& header) {
  Imf::FrameBuffer frame;
  for (const auto& [name, plane] : planes) {
    frame.insert(name, Imf::Slice::Make(header.channels()[name].type, plane.data,
                                        header.dataWindow(), plane.elemSize(), plane.step));
  }
  return frame;
}

bool is_written_anew(std::string_view attribute) {
  return attribute == "type" || attribute == kExifAttribute || attribute == kXmpAttribute ||
         attribute == kSoftwareAttribute;
}

void read_metadata(const Imf::Header& header, Origin& origin) {
  const auto text = [&](const char* name) {
    const auto* attribute = header.findTypedAttribute<Imf::StringAttribute>(name);
    return attribute != nullptr ? attribute->value() : "";
  };
  origin.is_marked = text(kSoftwareAttribute).starts_with(software_name(""));
  origin.metadata.xmp = text(kXmpAttribute);
  const std::string exif = from_hex(text(kExifAttribute));
  if (!exif.empty() && !read_exif_block(exif, origin.metadata)) {
    origin.unkeepable.insert("damaged EXIF");
  }
}

void write_metadata(Imf::Header& header, const Output& output) {
  const Metadata& metadata = output.metadata;
  const std::string& operation = output.encoding.operation;
  header.insert(kSoftwareAttribute, Imf::StringAttribute(software_name(operation)));
  header.insert(kXmpAttribute, Imf::StringAttribute(metadata.xmp));
  header.insert(kExifAttribute, Imf::StringAttribute(to_hex(marked_exif(output))));
}

void renew_preview(Imf::Header& header, const cv::Mat& samples) {
  if (!header.hasPreviewImage()) {
    return;
  }
  Imf::PreviewImage& preview = header.previewImage();
  const cv::Size size(static_cast<int>(preview.width()), static_cast<int>(preview.height()));
  if (!size.empty()) {
    cv::Mat rgba(size, CV_8UC4, preview.pixels());
    cv::mixChannels(preview_of(samples, size), rgba, {0, 0, 1, 1, 2, 2});
  }
}

void notice_attributes(const Imf::Header& header, Origin& origin) {
  const Imf::Header plain;
  for (auto attribute = header.begin(); attribute != header.end(); ++attribute) {
    const std::string name = attribute.name();
    if (plain.find(name) == plain.end() && !is_written_anew(name)) {
      origin.unportable.insert("header attributes");
    }
  }
  if (header.dataWindow() != header.displayWindow()) {
    origin.unportable.insert("display window");
  }
}

cv::Mat read_part(std::string_view file, Extent extent, Origin& origin) {
  // The header comes first, alone, because opening the file allocates by the size it states.
  Source source(file);
  int version = static_cast<int>(load_integer(file, 4, 4, Endian::kLittle));
  source.seekg(8);
  Settings settings;
  Imf::Header& header = settings.header;
  header.readFrom(source, version);
  const Imath::Box2i window = header.dataWindow();
  origin.size = checked_size(int64_t{window.max.x} - window.min.x + 1,
                             int64_t{window.max.y} - window.min.y + 1);
  origin.is_float = true;
  read_metadata(header, origin);
  if (Imf::isMultiPart(version) || Imf::isNonImage(version)) {
    throw std::runtime_error("EXR with several parts or deep pixels is not supported");
  }
  const auto names = picture_channels(header.channels());
  if (extent == Extent::kHeader) {
    return {};
  }

  Planes& planes = settings.other_channels;
  for (auto channel = header.channels().begin(); channel != header.channels().end(); ++channel) {
    // Integer channels are only carried along, so any type of their size will do.
    planes[channel.name()].create(origin.size,
                                  channel.channel().type == Imf::HALF ? CV_16F : CV_32F);
  }
  source.seekg(0);
  Imf::InputFile input(source, 0);
  input.setFrameBuffer(frame_of(planes, header));
  input.readPixels(window.min.y, window.max.y);
  std::vector<cv::Mat> picture;
  for (const std::string& name : names) {
    planes.extract(name).mapped().convertTo(picture.emplace_back(), CV_32F);
  }
  cv::Mat samples;
  cv::merge(picture, samples);

  if (header.hasTileDescription() && header.tileDescription().mode != Imf::ONE_LEVEL) {
    origin.unkeepable.insert("smaller levels of detail");
  }
  if (!planes.empty()) {
    origin.unportable.insert("further channels");
  }
  notice_attributes(header, origin);
  origin.is_premultiplied = has_alpha(samples);
  origin.settings = std::move(settings);
  return samples;
}

// Scan lines and a lossless compression, which keeps alpha and further channels exact.
Imf::Header header_like(const Imf::Header& source) {
  // Attributes are copied one by one, because Header::erase leaks them in OpenEXR 3.1.
  const std::set<std::string_view> outdated{"tiles", "chunkCount"};
  Imf::Header header;
  for (auto attribute = source.begin(); attribute != source.end(); ++attribute) {
    if (!outdated.contains(attribute.name()) && !is_written_anew(attribute.name())) {
      header.insert(attribute.name(), attribute.attribute());
    }
  }
  if (header.lineOrder() == Imf::RANDOM_Y) {
    header.lineOrder() = Imf::INCREASING_Y;
  }
  if (header.compression() > Imf::PIZ_COMPRESSION) {
    header.compression() = Imf::ZIP_COMPRESSION;
  }
  return header;
}

}  // namespace

cv::Mat read_exr(std::string_view file, Extent extent, Origin& origin, Notices& /*notices*/) {
  if (file.size() < 8) {
    throw std::runtime_error("damaged EXR: the file is truncated");
  }
  try {
    return read_part(file, extent, origin);
  } catch (const Iex::BaseExc& error) {
    throw std::runtime_error("damaged EXR: " + printable(error.what()));
  }
}

Bytes write_exr(const Output& output, Notices& notices) {
  const cv::Mat& samples = output.samples;
  const auto& settings = output.settings<Settings>();
  Imf::Header header = output.origin != nullptr ? header_like(settings.header)
                                                : Imf::Header(samples.cols, samples.rows);
  CV_Assert(output.origin == nullptr || output.origin->size == samples.size());
  write_metadata(header, output);
  renew_preview(header, samples);
  Planes planes = settings.other_channels;
  for (int c = 0; const auto& name : channel_names(samples.channels() >= 3, has_alpha(samples))) {
    if (header.channels().findChannel(name) == nullptr) {
      header.channels().insert(name, Imf::Channel(Imf::FLOAT));
    }
    cv::Mat plane;
    cv::extractChannel(samples, plane, c++);
    planes[name] = header.channels()[name].type == Imf::HALF ? to_half(plane, notices) : plane;
  }
  Bytes file;
  {
    Sink sink(file);
    Imf::OutputFile writer(sink, header, 0);  // finishes the file as it goes out of scope
    writer.setFrameBuffer(frame_of(planes, header));
    writer.writePixels(samples.rows);
  }
  return file;
}

}  // namespace onepass::tool
