// What the decoders of the formats share.
#pragma once

#include <csetjmp>
#include <cstdint>
#include <memory>
#include <string_view>

#include "media/image.h"

namespace nybble {

// Making one reads the file's header, and takes no memory that grows with the image.
class ImageDecoder {
 public:
  ImageDecoder() = default;
  ImageDecoder(const ImageDecoder&) = delete;
  ImageDecoder& operator=(const ImageDecoder&) = delete;
  virtual ~ImageDecoder() = default;

  virtual ImageSize size() const = 0;  // as stored
  virtual std::string_view exif() const = 0;
  virtual Pixels decode() = 0;  // once
};

std::unique_ptr<ImageDecoder> png_decoder(std::string_view file);
std::unique_ptr<ImageDecoder> jpeg_decoder(std::string_view file);
std::unique_ptr<ImageDecoder> webp_decoder(std::string_view file);

[[noreturn]] void fail_as_damaged(std::string_view format, std::string_view cause);

// libpng and libjpeg report an error by a longjmp, so `calls` must own nothing with a destructor.
// Returns whether they ran to their end.
template <class Calls>
[[gnu::noinline]] bool run_until_jump(std::jmp_buf& target, const Calls& calls) {
  if (setjmp(target) != 0) return false;
  calls();
  return true;
}

// a * b / 255, rounded.
inline uint8_t scaled_level(unsigned a, unsigned b) { return (a * b + 127) / 255; }

void lay_over_white(const uint8_t* rgba, size_t pixels, uint8_t* rgb);

}  // namespace nybble
