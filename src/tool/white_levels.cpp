#include "tool/white_levels.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "tool/names.h"

namespace onepass::tool {
namespace {

constexpr int kMostNarrowWhite = 16383;

struct Values {
  int64_t photos = 0;
  int peak = 0;

  [[nodiscard]] std::optional<int> white() const {
    for (const int white : {1023, 4095, kMostNarrowWhite}) {
      // A lone photo may only be dark, unless it has clipped there.
      if (photos > 1 ? peak > white / 4 && peak <= white : peak == white) {
        return white;
      }
    }
    return std::nullopt;
  }
};

}  // namespace

void find_white_levels(std::vector<Input>& inputs, Report& report) {
  const auto is_open = [](const Input& input) {
    return !input.is_skipped && !input.description.white;
  };
  if (std::ranges::none_of(inputs, is_open)) {
    return;
  }
  std::map<std::string, Values> cameras;
  std::mutex mutex;
  for_each_photo(inputs, "Finding white levels", report, [&](int32_t index) {
    const Input& input = inputs[index];
    std::unique_lock lock(mutex);
    Values& values = cameras[input.description.body];
    // The first photo that uses all its bits settles it.
    if (is_open(input) && values.peak <= kMostNarrowWhite) {
      lock.unlock();
      const auto peak = static_cast<int>(cv::norm(read_photo(input).pixels, cv::NORM_INF));
      lock.lock();
      values = {values.photos + 1, std::max(values.peak, peak)};
    }
  });
  for (Input& input : inputs) {
    if (is_open(input)) {
      input.description.white = cameras[input.description.body].white();
    }
  }
  for (const auto& [body, values] : cameras) {
    if (const auto white = values.white()) {
      report.warn("no value is above " + std::to_string(*white) + " in " +
                  counted(values.photos, "16-bit photo") + (body.empty() ? "" : " from " + body) +
                  ", so that was taken as white");
    }
  }
}

}  // namespace onepass::tool
