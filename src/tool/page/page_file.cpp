#include "tool/page/page_file.h"

#include <string>
#include <utility>

#include "tool/error.h"
#include "tool/names.h"

namespace onepass::tool {

namespace fs = std::filesystem;

PageFile::PageFile(const Options& options, const std::vector<Input>& inputs, fs::path stem)
    : outputs_(options, inputs), chosen_(options.report), stem_(std::move(stem)) {
  if (chosen_.empty()) {
    return;
  }
  if (resolved_folder(chosen_) == resolved_folder(options.output)) {
    stop<Conflict>("--report and --output both name ", options.report);
  }
  outputs_.claim({chosen_, OutputKind::kPage, {}});
}

// Several runs may write into one folder, one after another or at once. Each keeps its page.
fs::path PageFile::write_under_free_name(std::string_view html) {
  for (int64_t number = 1;; ++number) {
    const std::string suffix = number == 1 ? "" : std::string("-").append(std::to_string(number));
    const Destination page{stem_.string() + ".report" + suffix + ".html", OutputKind::kPage, {}};
    try {
      outputs_.claim(page);
      outputs_.write(page, html);
      return page.file;
    } catch (const Conflict&) {
      if (!fs::exists(fs::symlink_status(page.file))) {
        throw;
      }
    }
  }
}

void PageFile::write(std::string_view html, Report& report) {
  if (!chosen_.empty()) {
    outputs_.write({chosen_, OutputKind::kPage, {}}, html);
    report.wrote_page(as_text(chosen_));
    return;
  }
  // The user chose only the output's place, and may have no right to the folder above it.
  try {
    report.wrote_page(as_text(write_under_free_name(html)));
  } catch (const std::runtime_error& error) {
    report.warn(std::string("no report was written: ") + error.what() +
                "; --report names another place for it");
  }
}

}  // namespace onepass::tool
