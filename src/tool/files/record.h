// The record that an output carries in its XMP: what the tool did, and the metadata that it had to
// change, as that was.
#pragma once

#include "tool/files/metadata.h"
#include "tool/files/photo.h"

namespace onepass::tool {

struct Record {
  int passes = 0;  // through the tool
  bool is_srgb_converted = false;
  std::string profile;  // in hexadecimal
};

Record record_of(const Metadata& metadata);

// Makes the metadata true of the changed photo, and adds the record. `keeps_attachments` says
// whether a gain map or video that the XMP declares will still follow the picture.
void bring_up_to_date(Metadata& metadata, Photo& photo, const Encoding& encoding, int passes,
                      bool keeps_attachments);

}  // namespace onepass::tool
