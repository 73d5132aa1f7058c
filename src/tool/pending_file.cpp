#include "tool/pending_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <mutex>
#include <random>
#include <system_error>
#include <thread>

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

// Shared by the threads that have a temporary file.
std::shared_mutex& writing() {
  static std::shared_mutex mutex;
  return mutex;
}

// A photo may be private through its folder alone. Above `model`, the folders that have the same
// names as the new ones stand for them. Returns false after an error.
bool create_folder(const fs::path& folder, const fs::path& model) {
  if (fs::exists(folder)) {
    return true;
  }
  struct stat status{};
  const mode_t mode = stat(model.c_str(), &status) == 0 ? status.st_mode | S_IRWXU : ACCESSPERMS;
  const bool is_namesake = folder.filename() == model.filename();
  return create_folder(folder.parent_path(), is_namesake ? model.parent_path() : "") &&
         (mkdir(folder.c_str(), mode & ACCESSPERMS) == 0 || errno == EEXIST);
}

// Returns 0, or the error's number.
int write_and_close(int descriptor, std::string_view content) {
  while (!content.empty()) {
    const ssize_t count = write(descriptor, content.data(), content.size());
    if (count < 0) {
      const int cause = errno;
      close(descriptor);
      return cause;
    }
    content.remove_prefix(count);
  }
  return close(descriptor) == 0 ? 0 : errno;
}

}  // namespace

PendingFile::PendingFile(fs::path file, std::string_view content, const fs::path& source,
                         Readers readers)
    : file_(std::move(file)), delays_signals_(writing()) {
  const fs::path folder = fs::absolute(file_).parent_path();
  if (!create_folder(folder, source.empty() ? source : fs::absolute(source).parent_path())) {
    fail(errno);
  }
  // Containers that share a folder may have one process number.
  temporary_ = folder / (".onepass-" + std::to_string(std::random_device()()) + ".part");
  readers.limit_to_file(file_);
  readers.limit_to_file(source);
  const int descriptor = readers.create(temporary_);
  if (descriptor < 0) {
    fail(errno);
  }
  if (const int cause = write_and_close(descriptor, content); cause != 0) {
    unlink(temporary_.c_str());
    fail(cause);
  }
}

PendingFile::~PendingFile() { unlink(temporary_.c_str()); }

bool PendingFile::take_free_name() {
  // A memory card has no hard links, and NFS no such renaming.
  if (renameat2(AT_FDCWD, temporary_.c_str(), AT_FDCWD, file_.c_str(), RENAME_NOREPLACE) == 0 ||
      (errno == EINVAL && link(temporary_.c_str(), file_.c_str()) == 0)) {
    return true;
  }
  if (errno != EEXIST) {
    fail(errno);
  }
  return false;
}

void PendingFile::replace() {
  if (std::rename(temporary_.c_str(), file_.c_str()) != 0) {
    fail(errno);
  }
}

void PendingFile::fail(int cause) const {
  throw std::system_error(cause, std::generic_category(), "cannot write " + file_.string());
}

void protect_writes() {
  // An output would otherwise take a closed stream's number, and receive what is printed.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) {
      open("/dev/null", O_RDONLY);
    }
  }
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
  try {
    std::thread([signals] {
      int signal = 0;
      sigwait(&signals, &signal);
      const std::unique_lock lock(writing());
      pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
      std::raise(signal);
    }).detach();
  } catch (const std::system_error&) {
    // With no thread to spare, Ctrl-C acts at once, and may leave a hidden temporary file.
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  }
}

}  // namespace onepass::tool
