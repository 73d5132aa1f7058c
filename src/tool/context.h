// The threads and memory that the tool lends to the library's kernels.
#pragma once

#include <cstddef>
#include <memory>
#include <opencv2/core/utility.hpp>
#include <vector>

#include "onepass/core/context.h"
#include "onepass/core/index.h"
#include "tool/machine.h"

namespace onepass::tool {

// While one caller has OpenCV's threads, others run on their own.
class OpenCvThreads final : public ThreadPool {
 public:
  void run(int64_t count, int64_t grain, const Range& range) override {
    constexpr int64_t kMostParts = 4096;
    const auto parts = static_cast<int>(std::min(ceil_div(count, grain), kMostParts));
    const auto run_parts = [&](const cv::Range& some) {
      range(count * some.start / parts, count * some.end / parts);
    };
    // While every core has a photo, a helper would only speed this one up at another's cost. They
    // would then end at different times, and leave cores idle.
    int done = 0;
    for (; done < parts && BusyCore::are_all_busy(); ++done) {
      run_parts({done, done + 1});
    }
    cv::parallel_for_({done, parts}, run_parts);
  }
};

class HeapScratch final : public Scratch {
  void* allocate(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }
  std::vector<std::vector<std::byte>> blocks_;
};

// For one kernel call.
struct Borrowed {
  OpenCvThreads threads;
  HeapScratch scratch;

  CpuContext context() { return {threads, scratch}; }
};

}  // namespace onepass::tool
