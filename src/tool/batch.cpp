#include "tool/batch.h"

#include <algorithm>
#include <future>

#include "tool/error.h"
#include "tool/files/bytes.h"
#include "tool/files/mapped_file.h"
#include "tool/names.h"

namespace onepass::tool {

Batch::Batch(const Options& options, Encoding encoding, Report& report)
    : inputs(find_photos(options, report)),
      folder_(options.output),
      encoding_(std::move(encoding)),
      outputs_(options, inputs),
      report_(&report) {
  for (const Input& input : inputs) {
    if (!input.is_skipped) {
      outputs_.claim(output_of(input));
    }
  }
}

Destination Batch::output_of(const Input& input) const {
  std::filesystem::path file = folder_ / input.relative;
  const auto format = encoding_.format;
  if (format && format_of_name(file) != format) {
    file.replace_extension(extension_of(*format));
  }
  return {file, OutputKind::kPhoto, input.path};
}

Destination Batch::claim(const std::filesystem::path& name, OutputKind kind) {
  Destination output{folder_ / name, kind, {}};
  outputs_.claim(output);
  return output;
}

void Batch::write(const Destination& output, std::string_view content) {
  outputs_.write(output, content);
  report_->wrote(as_text(output.file));
}

void Batch::write_one(int32_t index, const Change& change,
                      const std::function<void()>& wait_for_turn) {
  const Input& input = inputs[index];
  const Destination output = output_of(input);
  Photo photo = read_photo(input);
  if (change(index, photo)) {
    const Bytes file = encode(photo, encoding_);
    wait_for_turn();
    outputs_.write(output, text_of(file));
    for (const std::string& notice : photo.notices) {
      report_->notice(input.name, notice);
    }
  } else {
    wait_for_turn();
    outputs_.write(output, MappedFile(input.path).content());
  }
  report_->wrote(as_text(output.file));
}

// No photo is written before the first. So of two runs at once, the one that loses that name stops
// with nothing written, and the folder is not left with a mixture.
void Batch::write(const Change& change) {
  const auto first = std::ranges::find(inputs, false, &Input::is_skipped) - inputs.begin();
  std::promise<void> first_is_settled;
  const std::shared_future<void> may_write = first_is_settled.get_future();
  for_each_photo(inputs, "Writing photos", *report_, [&](int32_t index) {
    if (index != first) {
      write_one(index, change, [may_write] { may_write.get(); });
      return;
    }
    try {
      write_one(index, change, [] {});
    } catch (const Conflict&) {
      first_is_settled.set_exception(std::current_exception());
      throw;
    } catch (const std::exception&) {
      first_is_settled.set_value();
      throw;
    }
    first_is_settled.set_value();
  });
}

}  // namespace onepass::tool
