#include "tool/outputs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <system_error>
#include <thread>

#include "tool/error.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

// Shared by the threads that have a temporary file.
std::shared_mutex& writing() {
  static std::shared_mutex mutex;
  return mutex;
}

std::optional<std::pair<uint64_t, uint64_t>> identity_of(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) {
    return std::nullopt;
  }
  return std::pair(status.st_dev, status.st_ino);
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  const fs::path real = fs::canonical(file);
  return std::ranges::mismatch(folder, real).in1 == folder.end();
}

bool is_original_photo(const fs::path& file) {
  try {
    return format_of_name(file) && !describe(file).is_output;
  } catch (const std::exception&) {
    return true;
  }
}

}  // namespace

OutputGuard::OutputGuard(const Options& options, const std::vector<Input>& inputs)
    : force_(options.force), photos_(inputs.empty() ? "" : fs::canonical(options.photos)) {
  for (const Input& input : inputs) {
    protect(input.path);
  }
  protect(options.calibration);
  std::error_code no_model;
  for (const auto& entry : fs::recursive_directory_iterator(
           options.colmap, fs::directory_options::skip_permission_denied, no_model)) {
    const fs::path stem = entry.path().stem();
    if (stem == "cameras" || stem == "images" || stem == "points3D") {
      protect(entry.path());
    }
  }
}

void OutputGuard::protect(const fs::path& file) {
  if (const auto identity = identity_of(file)) {
    inputs_.insert(*identity);
  }
}

void OutputGuard::claim(const fs::path& file) {
  if (!claimed_.insert(file).second) {
    stop("two photos would both be written to ", file.string(), "; rename one");
  }
  fs::path folder = fs::absolute(file).parent_path();
  while (!fs::exists(folder)) {
    folder = folder.parent_path();
  }
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0) {
    stop(folder.string(), " is not a folder that can be written to");
  }
  const auto identity = identity_of(file);
  if (!identity) {
    if (!file.has_filename()) {
      stop(file.string(), " names a folder, where a file is wanted");
    }
    return;
  }
  // The search passes over an output folder among the photos, but it may hold originals.
  if (inputs_.contains(*identity) ||
      (!photos_.empty() && is_inside(file, photos_) && is_original_photo(file))) {
    stop(file.string(), " is an input, which is never overwritten; choose another output");
  }
  if (!fs::is_regular_file(file)) {
    stop(file.string(), " exists, and is not a plain file");
  }
  if (!force_) {
    stop(file.string(), " exists; pass --force to replace it");
  }
}

void write_file(const fs::path& file, std::string_view content) {
  static std::atomic<int64_t> count = 0;
  const fs::path folder = fs::absolute(file).parent_path();
  fs::create_directories(folder);
  const fs::path temporary =
      folder / (".onepass-" + std::to_string(getpid()) + "-" + std::to_string(count++) + ".part");

  const std::shared_lock lock(writing());
  std::FILE* stream = std::fopen(temporary.c_str(), "wb");
  bool is_whole = stream != nullptr;
  if (is_whole) {
    is_whole = std::fwrite(content.data(), 1, content.size(), stream) == content.size();
    is_whole = std::fclose(stream) == 0 && is_whole;
  }
  if (!is_whole || std::rename(temporary.c_str(), file.c_str()) != 0) {
    const int cause = errno;
    unlink(temporary.c_str());
    throw std::system_error(cause, std::generic_category(), "cannot write " + file.string());
  }
}

void finish_writes_on_signals() {
  // A closed pipe or a quota then fails the write, and not the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    if (current.sa_handler != SIG_IGN) {  // as under nohup
      sigaddset(&signals, signal);
    }
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals] {
    int signal = 0;
    sigwait(&signals, &signal);
    const std::unique_lock lock(writing());
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(signal);
  }).detach();
}

}  // namespace onepass::tool
