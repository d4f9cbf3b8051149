#include "media/decode/decode.h"

#include <algorithm>
#include <utility>

#include "base/blanks.h"
#include "base/error.h"
#include "media/decode/decoder.h"
#include "media/decode/orientation.h"

namespace nybble {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view name;
};

constexpr Signature kOtherFormats[] = {
    {0, "GIF8", "a GIF"},         {0, "BM", "a BMP"},         {0, "II*\0"sv, "a TIFF"},
    {0, "MM\0*"sv, "a TIFF"},     {4, "ftypavi", "an AVIF"},  {4, "ftyphe", "a HEIC"},
    {4, "ftypmif1", "a HEIF"},    {4, "ftyp", "a video"},     {4, "JXL ", "a JPEG XL"},
    {0, "\xff\x0a", "a JPEG XL"}, {4, "jP  ", "a JPEG 2000"}, {0, "\0\0\1\0"sv, "an ICO"},
    {0, "8BPS", "a Photoshop"},   {0, "%PDF", "a PDF"},
};

bool has_at(std::string_view file, size_t offset, std::string_view bytes) {
  return file.size() >= offset && file.substr(offset).starts_with(bytes);
}

[[noreturn]] void refuse_format(std::string_view file) {
  const auto refuse = [](std::string_view name) {
    fail("it is {} file; send PNG, JPEG or WebP", name);
  };
  for (const auto& [offset, bytes, name] : kOtherFormats) {
    if (has_at(file, offset, bytes)) refuse(name);
  }
  const std::string start = lower_case(file.substr(0, 1024));
  if (start.find("<html") != start.npos || start.find("<!doctype html") != start.npos) {
    refuse("an HTML");
  }
  if (start.find("<svg") != start.npos) refuse("an SVG");
  fail("it is {}; send PNG, JPEG or WebP", file.empty() ? "empty" : "in no known format");
}

std::unique_ptr<ImageDecoder> open_image(std::string_view file) {
  check_image_file_bytes(file.size());
  std::unique_ptr<ImageDecoder> decoder;
  if (file.starts_with("\x89PNG")) {
    decoder = png_decoder(file);
  } else if (file.starts_with("\xff\xd8\xff")) {
    decoder = jpeg_decoder(file);
  } else if (file.starts_with("RIFF") && has_at(file, 8, "WEBP")) {
    decoder = webp_decoder(file);
  } else {
    refuse_format(file);
  }
  check_image_size(decoder->size());
  return decoder;
}

}  // namespace

void fail_as_damaged(std::string_view format, std::string_view cause) {
  fail("its {} data cannot be decoded ({}); save it again", format, cause);
}

void lay_over_white(const uint8_t* rgba, size_t pixels, uint8_t* rgb) {
  for (; pixels > 0; --pixels, rgba += 4, rgb += 3) {
    const uint8_t levels[] = {rgba[0], rgba[1], rgba[2]};
    const unsigned alpha = rgba[3];
    if (alpha == 255) {
      std::copy_n(levels, 3, rgb);
      continue;
    }
    for (int channel = 0; channel < 3; ++channel) {
      rgb[channel] = 255 - scaled_level(255 - levels[channel], alpha);
    }
  }
}

void check_image_size(ImageSize size) {
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  if (shorter < 1) fail("it has no pixels");
  if (size.pixels() <= kMaxImagePixels && longer <= kMaxImageSide) return;
  fail("it has {} x {} pixels, and the limits are {} in all and {} on a side; scale it down",
       size.width, size.height, kMaxImagePixels, kMaxImageSide);
}

void check_image_file_bytes(size_t bytes) {
  if (bytes <= kMaxImageFileBytes) return;
  fail("its file is larger than the limit of {} bytes; scale it down", kMaxImageFileBytes);
}

ImageSize measure_image(std::string_view file) {
  const auto decoder = open_image(file);
  return read_orientation(decoder->exif()).upright(decoder->size());
}

Pixels decode_image(std::string_view file) {
  auto decoder = open_image(file);
  const Orientation orientation = read_orientation(decoder->exif());
  Pixels stored = decoder->decode();
  decoder.reset();
  return orientation.upright(std::move(stored));
}

}  // namespace nybble
