#include "tool/inputs.h"

#include <algorithm>
#include <atomic>
#include <opencv2/core/utility.hpp>
#include <set>
#include <thread>

#include "tool/earlier_outputs.h"
#include "tool/error.h"
#include "tool/exposures.h"
#include "tool/names.h"
#include "tool/paths.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

class Search {
 public:
  Search(const fs::path& output, Report& report)
      : output_(identity_of(resolved_folder(output))), report_(&report) {}

  void visit(const fs::path& folder, const fs::path& relative) {
    const auto identity = identity_of(folder);
    // A link may lead back to a folder above it.
    if ((identity == output_ && !relative.empty()) || !ancestors_.insert(identity).second) {
      return;
    }
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (std::error_code broken_link; entry.is_directory(broken_link)) {
        if (!name.starts_with('.')) {
          visit(entry.path(), relative / name);
        }
      } else if (format_of_name(name) && !name.starts_with("._")) {
        add(entry.path(), relative / name);
      }
    }
    if (error) {
      report_->skip(as_text(relative / ""), "the folder cannot be read: " + error.message());
    }
    ancestors_.erase(identity);
  }

  void add(const fs::path& path, const fs::path& relative) {
    inputs.push_back({path, relative, as_text(relative), {}});
  }

  std::vector<Input> inputs;

 private:
  std::optional<FileIdentity> output_;
  Report* report_;
  std::set<std::optional<FileIdentity>> ancestors_;
};

// As many as there are cores, but with at most kMaxPixels in hand. Finding features takes about as
// much memory as a photo of kLeastCost pixels, however small the photo.
int64_t photos_at_once(const std::vector<Input>& inputs) {
  constexpr int64_t kLeastCost = int64_t{1} << 24;
  int64_t largest = kLeastCost;
  for (const Input& input : inputs) {
    largest = std::max<int64_t>(largest, input.description.size.area());
  }
  return std::min<int64_t>({cv::getNumThreads(), kMaxPixels / largest, std::ssize(inputs)});
}

}  // namespace

Photo read_photo(const Input& input) { return read_photo(input.path); }

std::vector<Input> find_photos(const Options& options, Report& report) {
  const fs::path photos = options.photos;
  Search search(options.output, report);
  if (fs::is_directory(photos)) {
    search.visit(photos, {});
  } else if (fs::exists(photos)) {
    search.add(photos, photos.filename());
  } else {
    stop(photos.string(), " does not exist");
  }
  std::vector<Input> inputs = std::move(search.inputs);
  if (inputs.empty()) {
    stop(photos.string(), " has no JPEG, PNG, TIFF, WebP or EXR files");
  }
  std::ranges::sort(inputs, {}, &Input::name);
  for_each_photo(inputs, "Reading headers", report,
                 [&](int32_t index) { inputs[index].description = describe(inputs[index].path); });
  pass_over_earlier_outputs(inputs, report);
  find_comparable_stops(inputs);
  return inputs;
}

void for_each_photo(std::vector<Input>& inputs, const std::string& stage, Report& report,
                    const std::function<void(int32_t)>& task) {
  report.begin(stage, std::ranges::count(inputs, false, &Input::is_skipped));
  std::atomic<int32_t> next = 0;
  std::atomic_flag has_conflict;
  std::exception_ptr conflict;
  const auto work = [&] {
    for (int32_t index = next++; index < std::ssize(inputs) && !has_conflict.test();
         index = next++) {
      Input& input = inputs[index];
      if (input.is_skipped) {
        continue;
      }
      try {
        task(index);
      } catch (const Conflict&) {
        if (!has_conflict.test_and_set()) {
          conflict = std::current_exception();
        }
        return;
      } catch (const std::exception& error) {
        input.is_skipped = true;
        report.skip(input.name, error.what());
      }
      report.advance();
    }
  };
  std::vector<std::jthread> workers(photos_at_once(inputs));
  for (std::jthread& worker : workers) {
    worker = std::jthread(work);
  }
  std::ranges::for_each(workers, &std::jthread::join);
  if (conflict) {
    std::rethrow_exception(conflict);
  }
  if (std::ranges::all_of(inputs, &Input::is_skipped)) {
    stop("every photo was skipped");
  }
}

}  // namespace onepass::tool
