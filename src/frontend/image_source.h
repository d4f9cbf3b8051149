// An image as a request gives it, before anything is read or decoded.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "media/image.h"

namespace nybble {

struct ImageSource {
  enum class Form : uint8_t {
    url,
    base64,
    file,     // the bytes of one
    rgb,      // [height][width][3], of `size`
    missing,  // `data` says why
  };

  Form form = Form::file;
  std::string data;
  std::string name = "the image";  // for errors: a field, or a file
  ImageSize size;
};

using ImageSources = std::vector<std::shared_ptr<const ImageSource>>;

// Whether a part of a message's content with this type is an image, in any of the APIs.
bool is_image_type(std::string_view type);

// From such a part. It may name one of `attached`, which a caller in this process passes beside
// the fields, by its index in `attached_image`.
std::shared_ptr<const ImageSource> read_image_source(const Json& part,
                                                     const ImageSources& attached);

// The slowest thing that the images in a request's body need.
enum class ImageWork : uint8_t { none, decoding, fetching };
ImageWork image_work(const Json& body);

}  // namespace nybble
