#pragma once

#include <cstddef>

#include "engine/request.h"
#include "media/image_processing.h"

namespace nybble {

inline constexpr size_t kMaxStopStrings = 128;
inline constexpr size_t kMaxStopStringBytes = 1024;
inline constexpr size_t kMaxCacheSaltBytes = 1024;

// Throws an Error that names the field if `request` cannot be served.
void validate_request(const Request& request, int vocab, int max_model_len);
// The same for its images. `processing` is that of the model, if it has a tower.
void validate_images(const Request& request, const std::optional<ImageProcessing>& processing);

// max_tokens, or else the rest of the context.
int output_limit(const Request& request, int max_model_len);

}  // namespace nybble
