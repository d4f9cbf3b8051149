#include <png.h>

#include <cstdio>
#include <new>

#include "media/decode/decoder.h"

namespace nybble {
namespace {

class PngDecoder : public ImageDecoder {
 public:
  explicit PngDecoder(std::string_view file) : rest_(file) {
    handles_.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
    handles_.info = png_create_info_struct(handles_.png);
    if (handles_.info == nullptr) throw std::bad_alloc();
    guarded([this](png_struct* png, png_info* info) {
      png_set_error_fn(png, this, on_error, [](png_struct*, const char*) {});
      png_set_read_fn(png, this, on_read);
      png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // Ours have a better message.
      // Text and colour profiles are compressed, and of no use here.
      png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                  reinterpret_cast<const png_byte*>("eXIf"), 1);
      png_read_info(png, info);
    });
  }

  ImageSize size() const override {
    return {static_cast<int>(png_get_image_width(handles_.png, handles_.info)),
            static_cast<int>(png_get_image_height(handles_.png, handles_.info))};
  }

  std::string_view exif() const override {
    png_uint_32 bytes = 0;
    png_byte* data = nullptr;
    png_get_eXIf_1(handles_.png, handles_.info, &bytes, &data);
    return {reinterpret_cast<const char*>(data), bytes};
  }

  Pixels decode() override {
    int passes = 1;
    guarded([&](png_struct* png, png_info* info) {
      png_set_expand(png);
      png_set_strip_16(png);
      png_set_gray_to_rgb(png);
      passes = png_set_interlace_handling(png);
      png_read_update_info(png, info);
    });
    Pixels image = blank_pixels(size());
    const size_t width = image.size.width;
    const size_t height = image.size.height;
    const bool has_alpha = png_get_channels(handles_.png, handles_.info) == 4;
    // Only an interlaced image comes back to its rows.
    const size_t kept_rows = passes > 1 ? height : 1;
    std::vector<uint8_t> rgba(has_alpha ? 4 * width * kept_rows : 0);
    guarded([&](png_struct* png, png_info*) {
      for (int pass = 1; pass <= passes; ++pass) {
        for (size_t row = 0; row < height; ++row) {
          uint8_t* const rgb = &image.rgb[3 * width * row];
          uint8_t* const read = has_alpha ? &rgba[4 * width * (row % kept_rows)] : rgb;
          png_read_row(png, read, nullptr);
          if (has_alpha && pass == passes) lay_over_white(read, width, rgb);
        }
      }
    });
    return image;
  }

 private:
  struct Handles {
    png_struct* png = nullptr;
    png_info* info = nullptr;

    ~Handles() { png_destroy_read_struct(&png, &info, nullptr); }
  };

  template <class Calls>
  void guarded(const Calls& calls) {
    if (run_until_jump(jump_, [&] { calls(handles_.png, handles_.info); })) return;
    fail_as_damaged("PNG", message_);
  }

  [[noreturn]] static void on_error(png_struct* png, const char* message) {
    auto* self = static_cast<PngDecoder*>(png_get_error_ptr(png));
    std::snprintf(self->message_, sizeof(self->message_), "%s", message);
    std::longjmp(self->jump_, 1);
  }

  static void on_read(png_struct* png, png_byte* out, size_t bytes) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (bytes > rest.size()) png_error(png, "the file is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), bytes));
  }

  std::string_view rest_;
  std::jmp_buf jump_;
  char message_[128] = {};
  Handles handles_;
};

}  // namespace

std::unique_ptr<ImageDecoder> png_decoder(std::string_view file) {
  return std::make_unique<PngDecoder>(file);
}

}  // namespace nybble
