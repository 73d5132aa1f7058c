#include "tool/tracks/colmap_model.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <fstream>
#include <map>

#include "tool/error.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "as COLMAP's binary files are");

struct Model {
  struct Camera {
    cv::Size size;
    bool is_equirectangular;
  };

  std::map<uint32_t, Camera> cameras;
  std::vector<ColmapImage> images;
  // points3D is read only to see that the model is whole.
  uint64_t track_lengths = 0;
  bool images_end_mid_line = false;

  void add_camera(uint32_t id, uint64_t width, uint64_t height, bool is_equirectangular) {
    if (std::min(width, height) == 0 || std::max(width, height) > INT32_MAX) {
      stop("camera ", id, " has the size ", width, "x", height);
    }
    cameras[id] = {{static_cast<int>(width), static_cast<int>(height)}, is_equirectangular};
  }

  void add_image(const std::string& name, uint32_t camera) {
    if (!cameras.contains(camera)) {
      stop(name, " has camera ", camera, ", which the cameras file lacks");
    }
    images.push_back(
        {as_text(name), camera, cameras[camera].size, cameras[camera].is_equirectangular, {}});
  }

  void add_point(double x, double y, uint64_t id) {
    if (id != UINT64_MAX) {  // a feature that belongs to no point
      images.back().points.push_back({cv::Point2d(x, y), id});
    }
  }
};

class BinaryFile {
 public:
  explicit BinaryFile(std::istream& stream) : stream_(&stream) {}

  template <typename Value>
  Value read() {
    Value value{};
    require(!stream_->read(reinterpret_cast<char*>(&value), sizeof(value)).fail());
    return value;
  }

  std::string name() {
    std::string text;
    require(std::getline(*stream_, text, '\0').good());
    return text;
  }

  void skip(uint64_t count, uint64_t bytes_each) {
    require(count <= INT32_MAX);
    const auto bytes = static_cast<std::streamsize>(count * bytes_each);
    require(stream_->ignore(bytes).gcount() == bytes);
  }

  template <typename Read>
  void for_each_record(const Read& read_record) {
    for (auto left = read<uint64_t>(); left > 0; --left) {
      read_record();
    }
  }

 private:
  static void require(bool is_there) {
    if (!is_there) {
      stop("it is truncated");
    }
  }

  std::istream* stream_;
};

// Words on lines, with # for comments.
class TextFile {
 public:
  explicit TextFile(std::istream& stream) : stream_(&stream) {}

  bool next_line() {
    const bool is_there = !std::getline(*stream_, line_).fail();
    ends_mid_line_ = is_there ? stream_->eof() : ends_mid_line_;
    rest_ = line_;
    if (++number_ == 1 && rest_.starts_with("\xef\xbb\xbf")) {
      rest_.remove_prefix(3);
    }
    rest_ = rest_.substr(0, rest_.find_last_not_of(kSpace) + 1);
    skip_space();
    if (rest_.find('\r') != std::string_view::npos) {
      stop("its lines end in CR alone; save it with LF or CRLF");
    }
    return is_there;
  }

  [[nodiscard]] bool has_more() const { return !rest_.empty(); }

  // A file that was cut short does. One that lost whole lines was thinned on purpose.
  [[nodiscard]] bool ends_mid_line() const { return ends_mid_line_; }

  std::string_view word() {
    require_more();
    const std::string_view first = rest_.substr(0, rest_.find_first_of(kSpace));
    rest_.remove_prefix(first.size());
    skip_space();
    return first;
  }

  std::string rest() {
    require_more();
    return std::string(rest_);
  }

  template <typename Number>
  Number number() {
    const std::string_view text = word();
    Number value{};
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end()) {
      stop("line ", number_, " has \"", text.substr(0, 40), "\" where a",
           std::is_integral_v<Number> ? " whole" : "", " number belongs");
    }
    return value;
  }

  void skip_numbers(int count) {
    for (; count > 0; --count) {
      number<double>();
    }
  }

  // Returns how many fewer there are than COLMAP's heading counts, as in "# Number of images: 18".
  template <typename Read>
  uint64_t for_each_record(const Read& read_record) {
    uint64_t promised = 0;
    uint64_t count = 0;
    while (next_line()) {
      if (rest_.starts_with("# Number of ")) {
        rest_.remove_prefix(rest_.find(':') + 1);
        skip_space();
        std::from_chars(rest_.begin(), rest_.end(), promised);
      } else if (has_more() && !rest_.starts_with('#')) {
        read_record();
        ++count;
      }
    }
    return promised - std::min(count, promised);
  }

 private:
  static constexpr const char* kSpace = " \t\r";

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kSpace), rest_.size()));
  }

  void require_more() const {
    if (!has_more()) {
      stop("line ", number_, " is truncated");
    }
  }

  std::istream* stream_;
  std::string line_;
  std::string_view rest_;
  int64_t number_ = 0;
  bool ends_mid_line_ = false;
};

void read_cameras(BinaryFile& file, Model& model) {
  constexpr uint32_t kEquirectangular = 17;
  static constexpr std::array kParametersByModel{3, 4,  4,  5, 8, 8, 12, 5, 4,
                                                 5, 12, 16, 4, 5, 3, 4,  6, 2};
  file.for_each_record([&] {
    const auto [id, kind] = file.read<std::array<uint32_t, 2>>();
    const auto [width, height] = file.read<std::array<uint64_t, 2>>();
    if (kind >= kParametersByModel.size()) {
      stop("camera ", id, " has the unknown model ", kind, "; convert the model to text");
    }
    file.skip(kParametersByModel[kind], sizeof(double));
    model.add_camera(id, width, height, kind == kEquirectangular);
  });
}

void read_images(BinaryFile& file, Model& model) {
  struct Feature {
    double x, y;
    uint64_t point;
  };
  file.for_each_record([&] {
    file.skip(1, 4 + 7 * sizeof(double));  // its id and pose
    const auto camera = file.read<uint32_t>();
    model.add_image(file.name(), camera);
    file.for_each_record([&] {
      const auto [x, y, point] = file.read<Feature>();
      model.add_point(x, y, point);
    });
  });
}

void read_points(BinaryFile& file, Model& /*model*/) {
  file.for_each_record([&] {
    file.skip(1, 8 + 3 * sizeof(double) + 3 + sizeof(double));  // its id, place, colour and error
    file.skip(file.read<uint64_t>(), 8);
  });
}

void read_cameras(TextFile& file, Model& model) {
  file.for_each_record([&] {
    const auto id = file.number<uint32_t>();
    const bool is_equirectangular = file.word() == "EQUIRECTANGULAR";
    const auto width = file.number<uint64_t>();
    model.add_camera(id, width, file.number<uint64_t>(), is_equirectangular);
    file.skip_numbers(2);  // no model has fewer
  });
}

void read_images(TextFile& file, Model& model) {
  const uint64_t missing = file.for_each_record([&] {
    file.skip_numbers(8);
    const auto camera = file.number<uint32_t>();
    model.add_image(file.rest(), camera);
    file.next_line();  // blank for a photo without features
    while (file.has_more()) {
      const auto x = file.number<double>();
      const auto y = file.number<double>();
      model.add_point(x, y, file.number<int64_t>());
    }
  });
  model.images_end_mid_line = file.ends_mid_line();
  if (missing > 0 && file.ends_mid_line()) {
    stop("it is truncated: it lacks ", missing, " of the entries that its heading counts");
  }
}

void read_points(TextFile& file, Model& model) {
  uint64_t last_id = 0;
  int64_t last_length = 0;
  const uint64_t missing = file.for_each_record([&] {
    last_id = file.number<uint64_t>();
    last_length = 0;
    for (file.skip_numbers(7); file.has_more(); file.skip_numbers(2)) {
      ++last_length;
    }
    model.track_lengths += last_length;
  });
  if (missing > 0 && file.ends_mid_line()) {
    for (const ColmapImage& image : model.images) {
      last_length -= std::ranges::count(image.points, last_id, &ColmapImage::Point::id);
    }
    if (last_length < 0) {
      stop("it is truncated: it ends within point ", last_id);
    }
  }
}

template <typename File>
Model read_model(const fs::path& folder, const std::string& extension) {
  Model model;
  const auto read = [&](const char* name, void (*read_part)(File&, Model&)) {
    const fs::path path = folder / (name + extension);
    try {
      std::ifstream stream(path, std::ios::binary);
      if (!stream) {
        stop(std::generic_category().message(errno));
      }
      File file(stream);
      read_part(file, model);
    } catch (const std::runtime_error& error) {
      stop("cannot read the COLMAP model's ", path.string(), ": ", error.what());
    }
  };
  read("cameras", read_cameras);
  read("images", read_images);
  if (fs::exists(folder / ("points3D" + extension))) {
    read("points3D", read_points);
  }
  uint64_t observations = 0;
  for (const ColmapImage& image : model.images) {
    observations += image.points.size();
  }
  if (observations == 0) {
    stop("the COLMAP model in ", folder.string(),
         " does not say where its photos show its points; leave out --colmap to match features");
  }
  if (observations < model.track_lengths && model.images_end_mid_line) {
    stop((folder / "images.txt").string(), " is truncated: it has ", observations, " of the ",
         model.track_lengths, " observations that points3D.txt lists");
  }
  return model;
}

// Empty if the folder has no model.
std::vector<ColmapImage> images_in(const fs::path& folder) {
  if (fs::is_regular_file(folder / "images.bin")) {
    return read_model<BinaryFile>(folder, ".bin").images;
  }
  if (fs::is_regular_file(folder / "images.txt")) {
    return read_model<TextFile>(folder, ".txt").images;
  }
  return {};
}

// Where COLMAP cannot join all of the photos, it writes several models, in no order of size.
std::vector<ColmapImage> largest_in(const fs::path& folder) {
  std::vector<ColmapImage> largest;
  for (int number = 0; fs::is_directory(folder / std::to_string(number)); ++number) {
    if (auto images = images_in(folder / std::to_string(number)); images.size() > largest.size()) {
      largest = std::move(images);
    }
  }
  return largest;
}

}  // namespace

std::vector<ColmapImage> read_colmap_model(const fs::path& folder) {
  for (const auto& [read, place] :
       {std::pair(&images_in, folder), std::pair(&largest_in, folder),
        std::pair(&largest_in, folder / "sparse"), std::pair(&images_in, folder / "sparse")}) {
    if (std::vector<ColmapImage> images = read(place); !images.empty()) {
      return images;
    }
  }
  stop(folder.string(), " is not a folder with a COLMAP model's images.bin or images.txt");
}

}  // namespace onepass::tool
