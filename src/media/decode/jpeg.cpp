#include <algorithm>
#include <cstdio>

// Each of these needs the one before it.
#include <jpeglib.h>

#include <jerror.h>

#include "media/decode/decoder.h"
#include "media/decode/orientation.h"

namespace nybble {
namespace {

// Encoders write about ten. Each is a pass over the whole image, and may take only a few bytes.
constexpr int kMaxJpegScans = 100;

class JpegDecoder : public ImageDecoder {
 public:
  explicit JpegDecoder(std::string_view file) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    guarded([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_.progress = &progress_;
      jpeg_mem_src(&jpeg_, reinterpret_cast<const uint8_t*>(file.data()), file.size());
      jpeg_set_marker_processor(&jpeg_, JPEG_APP0 + 1, on_application_marker);
      jpeg_read_header(&jpeg_, TRUE);
    });
  }

  ImageSize size() const override {
    return {static_cast<int>(jpeg_.image_width), static_cast<int>(jpeg_.image_height)};
  }

  std::string_view exif() const override { return exif_; }

  Pixels decode() override {
    const bool inks = jpeg_.out_color_space == JCS_CMYK;
    if (!inks) jpeg_.out_color_space = JCS_RGB;
    Pixels image = blank_pixels(size());
    const size_t width = image.size.width;
    std::vector<uint8_t> cmyk(inks ? 4 * width : 0);
    guarded([&] {
      jpeg_start_decompress(&jpeg_);
      for (size_t row = 0; row < jpeg_.image_height; ++row) {
        uint8_t* const rgb = &image.rgb[3 * width * row];
        uint8_t* read = inks ? cmyk.data() : rgb;
        jpeg_read_scanlines(&jpeg_, &read, 1);
        // As Photoshop writes them, 255 is no ink.
        for (size_t at = 0; inks && at < 3 * width; ++at) {
          rgb[at] = scaled_level(cmyk[at / 3 * 4 + at % 3], cmyk[at / 3 * 4 + 3]);
        }
      }
    });
    return image;
  }

 private:
  struct Decompressor : jpeg_decompress_struct {
    Decompressor() : jpeg_decompress_struct() {}
    ~Decompressor() { jpeg_destroy_decompress(this); }
  };

  template <class Calls>
  void guarded(const Calls& calls) {
    if (!run_until_jump(jump_, calls)) fail_as_damaged("JPEG", message_);
  }

  [[noreturn]] void give_up(const char* cause) {
    std::snprintf(message_, sizeof(message_), "%s", cause);
    std::longjmp(jump_, 1);
  }

  template <class Jpeg>
  static JpegDecoder& owner(Jpeg* jpeg) {
    return *static_cast<JpegDecoder*>(jpeg->client_data);
  }

  [[noreturn]] static void on_error(j_common_ptr jpeg) {
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    owner(jpeg).give_up(cause);
  }

  // Many files that viewers show have stray bytes, so only one warning counts.
  static void on_message(j_common_ptr jpeg, int /*level*/) {
    if (jpeg->err->msg_code == JWRN_JPEG_EOF) owner(jpeg).give_up("the file is cut short");
  }

  static void on_progress(j_common_ptr jpeg) {
    JpegDecoder& self = owner(jpeg);
    if (self.jpeg_.input_scan_number > kMaxJpegScans) self.give_up("it has too many scans");
  }

  // The whole file is in memory, so the segment needs no copy. Its length counts its own two bytes.
  static boolean on_application_marker(j_decompress_ptr jpeg) {
    jpeg_source_mgr& source = *jpeg->src;
    JpegDecoder& self = owner(jpeg);
    const uint8_t* const start = source.next_input_byte;
    const size_t length = source.bytes_in_buffer < 2 ? 2 : std::max(start[0] << 8 | start[1], 2);
    if (length > source.bytes_in_buffer) self.give_up("the file is cut short");
    const std::string_view segment(reinterpret_cast<const char*>(start) + 2, length - 2);
    if (self.exif_.empty() && segment.starts_with(kExifPrefix)) self.exif_ = segment;
    source.next_input_byte += length;
    source.bytes_in_buffer -= length;
    return TRUE;
  }

  std::string_view exif_;
  std::jmp_buf jump_;
  char message_[JMSG_LENGTH_MAX] = {};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{.progress_monitor = on_progress};
  Decompressor jpeg_;
};

}  // namespace

std::unique_ptr<ImageDecoder> jpeg_decoder(std::string_view file) {
  return std::make_unique<JpegDecoder>(file);
}

}  // namespace nybble
