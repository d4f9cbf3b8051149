#include <webp/demux.h>

#include "media/decode/decoder.h"

namespace nybble {
namespace {

// A still image is read as an animation of one frame.
class WebpDecoder : public ImageDecoder {
 public:
  explicit WebpDecoder(std::string_view file)
      : file_{reinterpret_cast<const uint8_t*>(file.data()), file.size()},
        chunks_(WebPDemux(&file_), WebPDemuxDelete) {
    if (!chunks_) fail_as_damaged("WebP", "the file is cut short, or its header is wrong");
  }

  ImageSize size() const override {
    return {static_cast<int>(WebPDemuxGetI(chunks_.get(), WEBP_FF_CANVAS_WIDTH)),
            static_cast<int>(WebPDemuxGetI(chunks_.get(), WEBP_FF_CANVAS_HEIGHT))};
  }

  std::string_view exif() const override {
    WebPChunkIterator found;
    if (WebPDemuxGetChunk(chunks_.get(), "EXIF", 1, &found) == 0) return {};
    const std::string_view data(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
    WebPDemuxReleaseChunkIterator(&found);
    return data;
  }

  Pixels decode() override {
    const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(
        WebPAnimDecoderNew(&file_, nullptr), WebPAnimDecoderDelete);
    uint8_t* rgba = nullptr;
    int time = 0;
    if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &time) == 0) {
      fail_as_damaged("WebP", "its pixels are damaged");
    }
    Pixels image = blank_pixels(size());
    lay_over_white(rgba, image.size.pixels(), image.rgb.data());
    return image;
  }

 private:
  WebPData file_;
  std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks_;
};

}  // namespace

std::unique_ptr<ImageDecoder> webp_decoder(std::string_view file) {
  return std::make_unique<WebpDecoder>(file);
}

}  // namespace nybble
