#include "tool/batch.h"

#include <algorithm>
#include <future>

#include "tool/error.h"
#include "tool/files/bytes.h"
#include "tool/files/mapped_file.h"
#include "tool/frames.h"
#include "tool/names.h"
#include "tool/output_names.h"
#include "tool/sidecars.h"

namespace onepass::tool {

Batch::Batch(const Options& options, Encoding encoding, Report& report)
    : inputs(find_photos(options, report, encoding.operation == "apply")),
      folder_(options.output),
      encoding_(std::move(encoding)),
      names_(output_names(inputs, encoding_.format)),
      outputs_(options, inputs),
      report_(&report) {
  for (int32_t index = 0; index < std::ssize(inputs); ++index) {
    if (!inputs[index].is_skipped) {
      outputs_.claim(output_of(index));
    }
  }
}

Destination Batch::output_of(int32_t index) const {
  return {folder_ / names_[index], OutputKind::kPhoto, inputs[index].path};
}

void Batch::write_one(int32_t index, const Change& change,
                      const std::function<void()>& wait_for_turn) {
  const Input& input = inputs[index];
  const Destination output = output_of(index);
  Photo photo = read_photo(input);
  if (change(index, photo) || is_converted(input, encoding_.format)) {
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
  const auto write_in_turn = [&](int32_t index) {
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
  };
  // The result, and its file. A format that was asked for holds 16 bits or floats.
  const int64_t bytes_per_pixel = encoding_.format ? 32 : 4;
  for_each_photo(inputs, "Writing photos", *report_, write_in_turn, bytes_per_pixel);
  carry_sidecars(inputs, encoding_.format, folder_, *report_);
  warn_of_other_frames(inputs, names_, folder_, *report_);
}

}  // namespace onepass::tool
