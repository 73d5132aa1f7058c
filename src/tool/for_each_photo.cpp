#include <algorithm>
#include <atomic>
#include <opencv2/core/utility.hpp>
#include <thread>

#include "tool/error.h"
#include "tool/inputs.h"
#include "tool/machine.h"
#include "tool/video/video.h"

namespace onepass::tool {
namespace {

// The libraries of these formats may hang when memory runs out, or blame the file.
bool needs_memory_first(const Description& photo) {
  return photo.format == Format::kHeic || photo.format == Format::kAvif ||
         photo.format == Format::kRaw;
}

// A description does not tell 8 bits from 16, but for some formats.
int64_t bytes_needed(const Description& photo, int64_t bytes_per_pixel) {
  const bool is_8_bit = photo.format == Format::kJpeg || photo.format == Format::kWebp;
  const int64_t sample = photo.is_float ? 4 : 2 - static_cast<int>(is_8_bit);
  const int64_t samples_held = photo.format == Format::kRaw ? 12 : 8;
  return photo.size.area() * (samples_held * sample + bytes_per_pixel);
}

// As many as there are cores and memory for, but with at most kMaxPixels in hand.
int64_t photos_at_once(const std::vector<Input>& inputs, int64_t bytes_per_pixel) {
  constexpr int64_t kBytesOfAnyPhoto = int64_t{1} << 26;  // to find its features, however small
  int64_t pixels = 1;
  int64_t bytes = 0;
  for (const Input& input : inputs) {
    if (!input.is_skipped) {
      pixels = std::max<int64_t>(pixels, input.description.size.area());
      bytes = std::max(bytes, bytes_needed(input.description, bytes_per_pixel));
    }
  }
  return std::min<int64_t>({cv::getNumThreads(), kMostAtOnce, std::ssize(inputs),
                            kMaxPixels / pixels, free_memory() / (kBytesOfAnyPhoto + bytes)});
}

std::string megabytes(int64_t bytes) { return std::to_string(bytes / 1'000'000 + 1) + " MB"; }

std::string reason_for(const std::exception& error, const Description& photo, int64_t needed,
                       int64_t free) {
  std::string reason = message_of(error);
  if (is_out_of_memory(error) && !photo.size.empty()) {
    reason += ": its " + std::to_string(photo.size.width) + " x " +
              std::to_string(photo.size.height) + " pixels need about " + megabytes(needed) +
              ", and " + megabytes(free) + " are free";
  }
  return reason;
}

// The calling thread is one of them, and does it all if no other can start.
void run_on_threads(int64_t count, const std::function<void()>& work) {
  std::vector<std::jthread> others;
  while (std::ssize(others) + 1 < count) {
    try {
      others.emplace_back(work);
    } catch (const std::system_error&) {
      break;
    }
  }
  work();
}

}  // namespace

void for_each_photo(std::vector<Input>& inputs, const std::string& stage, Report& report,
                    const std::function<void(int32_t)>& task, int64_t bytes_per_pixel) {
  report.begin(stage, std::ranges::count(inputs, false, &Input::is_skipped));
  std::atomic<int32_t> next = 0;
  std::atomic_flag has_conflict;
  std::exception_ptr conflict;
  const int64_t free = free_memory();
  run_on_threads(photos_at_once(inputs, bytes_per_pixel), [&] {
    const BusyCore busy;
    for (int32_t index = next++; index < std::ssize(inputs) && !has_conflict.test();
         index = next++) {
      Input& input = inputs[index];
      if (input.is_skipped) {
        continue;
      }
      const int64_t needed = bytes_needed(input.description, bytes_per_pixel);
      try {
        if (needed > free && needs_memory_first(input.description)) {
          throw std::bad_alloc();
        }
        task(index);
      } catch (const Conflict&) {
        if (!has_conflict.test_and_set()) {
          conflict = std::current_exception();
        }
        return;
      } catch (const std::exception& error) {
        input.is_skipped = true;
        report.skip(input.name, reason_for(error, input.description, needed, free));
      }
      report.advance();
    }
  });
  for (const Input& input : inputs) {
    if (input.video) {
      input.video->rest();
    }
  }
  if (conflict) {
    std::rethrow_exception(conflict);
  }
  if (std::ranges::all_of(inputs, &Input::is_skipped)) {
    stop("every photo was skipped");
  }
}

}  // namespace onepass::tool
