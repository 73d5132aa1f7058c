#include "tool/calibration_file.h"

#include <array>
#include <fstream>

#include "onepass/calibration/file_format.h"
#include "tool/error.h"

namespace onepass::tool {
namespace {

std::string bytes_of(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (stream && std::filesystem::is_regular_file(file)) {
    calibration::check_file_size(static_cast<int64_t>(std::filesystem::file_size(file)));
  }
  // A pipe has no size.
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (stream.read(block.data(), block.size()).gcount() > 0) {
    bytes.append(block.data(), stream.gcount());
    calibration::check_file_size(std::ssize(bytes));
  }
  if (!stream.eof()) {
    stop(std::generic_category().message(errno));
  }
  return bytes;
}

calibration::Calibration read(const std::filesystem::path& file) {
  calibration::Calibration calibration = calibration::from_text(bytes_of(file));
  if (!calibration.names_images) {
    stop("PPISP's export names no images; load it into onepass.isp.PPISP and save_calibration");
  }
  if (calibration.images.empty()) {
    stop("it has no images");
  }
  return calibration;
}

}  // namespace

calibration::Calibration read_calibration(const std::filesystem::path& file) {
  try {
    return read(file);
  } catch (const std::runtime_error& error) {
    stop("cannot read the calibration ", file.string(), ": ", error.what());
  }
}

std::string calibration_text(const calibration::Calibration& calibration) {
  return calibration::to_text(calibration);
}

}  // namespace onepass::tool
