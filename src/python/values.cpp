// Python's dicts, lists and scalars as trees, which the front end's readers check field by field.
#include <nanobind/stl/string.h>

#include <cmath>

#include "python/bindings.h"

namespace nybble::python {
namespace {

// A surrogate without its other half becomes U+FFFD.
std::string text_of(nb::handle text) {
  std::string bytes;
  if (nb::try_cast(text, bytes)) return bytes;
  return nb::cast<std::string>(
      text.attr("encode")("utf-16", "surrogatepass").attr("decode")("utf-16", "replace"));
}

bool is_a(nb::handle value, const char* abstract_type) {
  return nb::isinstance(value, nb::module_::import_("collections.abc").attr(abstract_type));
}

// `name` is that of the outermost field.
Json convert(nb::handle value, const std::string& name, size_t depth) {
  if (depth > kMaxJsonDepth) fail("{} has more than {} levels of nesting", name, kMaxJsonDepth);
  PyObject* object = value.ptr();
  if (value.is_none()) return nullptr;
  if (PyBool_Check(object)) return nb::cast<bool>(value);
  if (PyUnicode_Check(object)) return text_of(value);
  if (PyLong_Check(object)) {
    if (int64_t small = 0; nb::try_cast(value, small)) return small;
    if (uint64_t large = 0; nb::try_cast(value, large)) return large;
    // Only a chat template can read more digits.
    if (name == "messages") return Json::verbatim(text_of(nb::str(value)));
  }
  if (PyLong_Check(object) || PyFloat_Check(object)) {
    const auto number = static_cast<double>(nb::float_(value));
    if (!std::isfinite(number)) fail("{} cannot be used: {} is not a finite number", name, number);
    return number;
  }
  // NumPy's and torch's arrays and scalars
  if (nb::hasattr(value, "tolist")) return convert(value.attr("tolist")(), name, depth + 1);
  if (PyDict_Check(object) || (!PyList_Check(object) && is_a(value, "Mapping"))) {
    Json members = Json::object();
    for (const nb::handle key : value) {
      members.add(text_of(nb::str(key)), convert(value[key], name, depth + 1));
    }
    return members;
  }
  if (!PyList_Check(object) && !PyTuple_Check(object) && !PyAnySet_Check(object) &&
      !PyRange_Check(object)) {
    throw nb::type_error(
        format_text("{} cannot be used: a {} is not a number, string, list or dict", name,
                    text_of(value.type().attr("__name__")))
            .c_str());
  }
  Json items = Json::array();
  for (const nb::handle item : value) items.push(convert(item, name, depth + 1));
  return items;
}

}  // namespace

Json fields_of(const nb::dict& fields) {
  Json json = Json::object();
  for (const auto& [key, value] : fields) {
    const std::string name = text_of(key);
    if (name != kImagesKey) json.add(name, convert(value, name, 1));
  }
  return json;
}

ImageSources images_of(const nb::dict& fields) {
  ImageSources sources;
  if (!fields.contains(kImagesKey)) return sources;
  for (const nb::handle given : fields[kImagesKey]) {
    ImageSource source{.name = format_text("image {}", sources.size())};
    if (PyUnicode_Check(given.ptr())) {
      source.form = ImageSource::Form::url;
      source.data = text_of(given);
    } else {
      const bool raw = PyTuple_Check(given.ptr());
      const auto bytes = raw ? nb::cast<nb::bytes>(given[2]) : nb::cast<nb::bytes>(given);
      source.form = raw ? ImageSource::Form::rgb : ImageSource::Form::file;
      source.data.assign(bytes.c_str(), bytes.size());
      if (raw) source.size = {nb::cast<int>(given[0]), nb::cast<int>(given[1])};
    }
    sources.push_back(std::make_shared<ImageSource>(std::move(source)));
  }
  return sources;
}

}  // namespace nybble::python
