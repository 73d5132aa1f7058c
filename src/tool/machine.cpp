#include "tool/machine.h"

#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <mutex>
#include <opencv2/core.hpp>
#include <system_error>
#include <vector>

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = int64_t{1} << 60;

// From one of the kernel's lists of "Name: 123 kB".
int64_t bytes_in(const char* list, const std::string& name, int64_t if_absent) {
  std::ifstream file(list);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name + ":")) {
      return std::stoll(line.substr(name.size() + 1)) * 1024;
    }
  }
  return if_absent;
}

int64_t used(const std::string& name) { return bytes_in("/proc/self/status", name, 0); }

int64_t limit_of(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, kUnlimited));
}

// That of a container or a cluster's job: the least in the process's control group and those above.
int64_t group_limit() {
  int64_t least = kUnlimited;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_version_1 = line.find(":memory:") != std::string::npos;
    if (!is_version_1 && !line.starts_with("0::")) {
      continue;
    }
    fs::path group = is_version_1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
    for (const fs::path& part : fs::path(line.substr(line.find(":/") + 1))) {
      group /= part.relative_path();
      std::ifstream file(group / (is_version_1 ? "memory.limit_in_bytes" : "memory.max"));
      if (int64_t limit = 0; file >> limit) {
        least = std::min(least, limit);
      }
    }
  }
  return least;
}

// OpenCV's pool ends the process if one of its threads cannot start, so this tries first. A
// std::thread would leave 64 MB of address space behind, for its heap.
int threads_that_start(int wanted) {
  std::mutex gate;
  const auto pass = [](void* mutex) -> void* {
    const std::scoped_lock lock(*static_cast<std::mutex*>(mutex));
    return nullptr;
  };
  std::vector<pthread_t> threads(wanted);
  int count = 0;
  {
    const std::scoped_lock closed(gate);
    while (count < wanted && pthread_create(&threads[count], nullptr, pass, &gate) == 0) {
      ++count;
    }
  }
  for (int index = 0; index < count; ++index) {
    pthread_join(threads[index], nullptr);
  }
  return count;
}

}  // namespace

void fit_to_machine() {
  const int64_t installed =
      bytes_in("/proc/meminfo", "MemTotal", kUnlimited) + bytes_in("/proc/meminfo", "SwapTotal", 0);
  rlimit data{};
  getrlimit(RLIMIT_DATA, &data);
  data.rlim_cur =
      std::min<rlim_t>(data.rlim_cur, used("VmData") + std::min(installed, group_limit()));
  setrlimit(RLIMIT_DATA, &data);

  // A job may have a thread for its photo, one in OpenCV's pool and one in a video's decoder, each
  // with a stack and a heap.
  constexpr int kThreadsOfJob = 3;
  constexpr int64_t kBytesOfJob = int64_t{1} << 28;
  int jobs = static_cast<int>(std::min<int64_t>(cv::getNumThreads(), free_memory() / kBytesOfJob));
  if (jobs > 1) {
    jobs = threads_that_start(jobs * kThreadsOfJob) / kThreadsOfJob;
  }
  if (jobs < cv::getNumThreads()) {
    cv::setNumThreads(std::max(jobs, 1));
  }
}

bool BusyCore::are_all_busy() { return count >= cv::getNumThreads(); }

int64_t free_memory() {
  const int64_t unused = bytes_in("/proc/meminfo", "MemAvailable", kUnlimited);
  return std::max<int64_t>(0, std::min({unused, limit_of(RLIMIT_AS) - used("VmSize"),
                                        limit_of(RLIMIT_DATA) - used("VmData")}));
}

bool is_out_of_memory(const std::exception& error) {
  if (const auto* from_opencv = dynamic_cast<const cv::Exception*>(&error)) {
    return from_opencv->code == cv::Error::StsNoMem;
  }
  if (const auto* from_system = dynamic_cast<const std::system_error*>(&error)) {
    return from_system->code() == std::errc::not_enough_memory;
  }
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

std::string message_of(const std::exception& error) {
  if (is_out_of_memory(error)) {
    return "there is not enough memory";
  }
  const auto* from_opencv = dynamic_cast<const cv::Exception*>(&error);
  return from_opencv != nullptr ? "OpenCV failed in " + from_opencv->func + ": " + from_opencv->err
                                : error.what();
}

}  // namespace onepass::tool
