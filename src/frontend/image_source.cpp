#include "frontend/image_source.h"

#include <algorithm>

#include "media/source/url.h"

namespace nybble {
namespace {

// Chat completions and Responses have image_url, and Messages a source. The others are those of
// transformers and MCP, which agents pass on.
Json url_field(const Json& part) {
  for (const char* key : {"image_url", "source", "url", "image"}) {
    const Json value = part[key];
    if (Json url = value.is_object() ? value["url"] : value; url.is_text()) return url;
  }
  return {};
}

}  // namespace

bool is_image_type(std::string_view type) {
  return type == "computer_screenshot" || type.find("image") != type.npos;
}

std::shared_ptr<const ImageSource> read_image_source(const Json& part,
                                                     const ImageSources& attached) {
  using Form = ImageSource::Form;
  if (const Json index = part["attached_image"]; index.present() && !attached.empty()) {
    return attached[index.integer(0, std::ssize(attached) - 1)];
  }
  const auto source = [&](Form form, std::string data) {
    return std::make_shared<ImageSource>(ImageSource{form, std::move(data), part.path()});
  };
  if (const Json url = url_field(part); url.present()) return source(Form::url, url.text());
  const Json holder = part["source"].is_object() ? part["source"] : part;
  if (holder["data"].is_text()) return source(Form::base64, holder["data"].text());
  return source(Form::missing, holder["file_id"].present()
                                   ? "it is a file_id, and nothing is stored; send a data URL"
                                   : "it has no URL and no data; send a data URL");
}

ImageWork image_work(const Json& body) {
  ImageWork work = ImageWork::none;
  if (body.is_array()) {
    for (const Json& item : body.items()) work = std::max(work, image_work(item));
  }
  if (!body.is_object()) return work;
  const Json type = body["type"];
  if (type.is_text() ? is_image_type(type.text()) : body.contains("image_url")) {
    work = is_remote_url(url_field(body).text_or("")) ? ImageWork::fetching : ImageWork::decoding;
  }
  for (const char* key : {"messages", "input", "content", "output", "source", "thinking"}) {
    if (body.contains(key)) work = std::max(work, image_work(body[key]));
  }
  return work;
}

}  // namespace nybble
