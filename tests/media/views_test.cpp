// tests/oracle compares the views' sizes and pixels with transformers'.
#include <set>

#include "media/views.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using Layout = ImageProcessing::Layout;

ImageProcessing processing_of(Layout layout, const char* config, const char* overrides = "{}") {
  return read_image_processing({.layout = layout, .patch = 16, .merge = 2, .tile = 64},
                               Json::parse(config, "preprocessor_config.json"),
                               Json::parse(overrides, "--mm-processor-kwargs"));
}

TEST(ImageProcessing, RefusesWhatItCannotFollow) {
  const auto refusal = [](Layout layout, const char* config, const char* overrides = "{}") {
    return error_of([&] { processing_of(layout, config, overrides); });
  };
  EXPECT_THAT(refusal(Layout::scaled, R"({"do_resize": false})"), HasSubstr("do_resize"));
  EXPECT_THAT(refusal(Layout::scaled, R"({"resample": 0})"), HasSubstr("3 for bicubic"));
  EXPECT_THAT(refusal(Layout::scaled, R"({"patch_size": 14})"), HasSubstr("16, as in config.json"));
  EXPECT_THAT(refusal(Layout::scaled, R"({"image_std": 0})"), HasSubstr("image_std"));
  EXPECT_THAT(refusal(Layout::scaled, "{}", R"({"max_pixels": 1000})"), HasSubstr("1024 pixels"));
  EXPECT_THAT(refusal(Layout::scaled, "{}", R"({"max_pixel": 9999})"),
              HasSubstr("max_pixel is not supported"));
  EXPECT_THAT(refusal(Layout::tiled, "{}", R"({"max_pixels": 9999})"),
              HasSubstr("do_image_splitting and size"));
  EXPECT_THAT(refusal(Layout::filled, "{}", R"({"max_soft_tokens": 100})"),
              HasSubstr("70, 140, 280, 560 or 1120"));
}

TEST(ImageProcessing, TakesEachSpellingOfTheCap) {
  for (const char* overrides :
       {R"({"max_pixels": 5000, "fps": 2})", R"({"size": {"longest_edge": 5000}})",
        R"({"images_kwargs": {"max_pixels": 5000}})"}) {
    const ImageProcessing processing = processing_of(Layout::scaled, "{}", overrides);
    EXPECT_EQ(processing.max_pixels, 5000);
    EXPECT_TRUE(processing.max_pixels_chosen);
  }
  EXPECT_FALSE(processing_of(Layout::scaled, R"({"max_pixels": 5000})").max_pixels_chosen);
}

TEST(ViewPlans, NeverPassThePlannedCap) {
  for (const int64_t cap : {1024, 5000, 65536, 70000, 2'000'000}) {
    ImageProcessing planned = processing_of(Layout::scaled, "{}");
    planned.max_pixels = cap;
    const Json greedy = {{"min_pixels", 1 << 25}, {"max_pixels", 1 << 26}};
    for (const ImageProcessing& processing : {planned, with_request_overrides(planned, greedy)}) {
      for (const ImageSize size : {ImageSize{1, 1}, {7, 5}, {200, 1}, {30, 6000}, {9000, 8000}}) {
        const ImageSize view = plan_views(size, processing).view_size();
        EXPECT_TRUE(view.pixels() > 0 && view.pixels() <= cap) << cap << " " << size.width;
        EXPECT_EQ(view.width % 32 + view.height % 32, 0);
      }
    }
  }
}

TEST(ViewPlans, SayWhetherThePlanMadeThemSmaller) {
  ImageProcessing processing = processing_of(Layout::scaled, "{}");
  EXPECT_FALSE(plan_views({9000, 8000}, processing).capped);
  processing.max_pixels = 1 << 21;
  EXPECT_FALSE(plan_views({1920, 1080}, processing).capped);
  EXPECT_TRUE(plan_views({3840, 2160}, processing).capped);
  const auto asked = with_request_overrides(processing, {{"max_pixels", 1 << 20}});
  EXPECT_FALSE(plan_views({3840, 2160}, asked).capped);
}

TEST(Views, DifferInTheirHashesWhereverTheyMayDifferInPixels) {
  std::set<ImageHash> hashes;
  size_t count = 0;
  for (const char* overrides : {"{}", R"({"size": {"longest_edge": 252}})"}) {
    const ImageProcessing processing = processing_of(Layout::tiled, "{}", overrides);
    const Pixels image = blank_pixels({20, 10});
    const ViewPlan plan = plan_views(image.size, processing);
    for (const ImageHash& hash : {hash_of_views("a", {}, plan), hash_of_views("b", {}, plan),
                                  hash_of_views("a", {20, 10}, plan)}) {
      for (const auto& view : make_views(image, plan, processing, hash)) hashes.insert(view->hash);
      count += 4 * 2 + 1;
    }
  }
  EXPECT_EQ(hashes.size(), count);
}

}  // namespace
}  // namespace nybble
