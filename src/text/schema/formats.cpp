// The values of `format` that are enforced.
#include "text/schema/document.h"

namespace nybble::schema {
namespace {

constexpr std::string_view kHex = "[0-9A-Fa-f]";
constexpr std::string_view kOctet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
constexpr std::string_view kLabel = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
constexpr std::string_view kOffset = "(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
constexpr std::string_view kPointer = "(/([^/~]|~[01])*)*";

// RFC 3339, with the real length of each month.
std::string date() {
  constexpr std::string_view kByFour = "(0[48]|[2468][048]|[13579][26])";
  return format_text(
      "((?!0000)[0-9]{{4}}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"
      "(0[13578]|1[02])-31)|([0-9][0-9]{0}|{0}00)-02-29)",
      kByFour);
}

std::string time() {
  return format_text(R"(([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{{1,9}})?{})", kOffset);
}

// Units come in order, with at least one after the P and after a T.
std::string duration() {
  return format_text(R"(P({0}W|(?!$)({0}Y)?({0}M)?({0}D)?(T(?!$)({0}H)?({0}M)?({0}(\.{0})?S)?)?))",
                     "[0-9]{1,9}");
}

std::string ipv4() { return format_text(R"({0}(\.{0}){{3}})", kOctet); }

// Eight groups, or at most seven around "::". The last two may be written as an IPv4 address.
std::string ipv6() {
  const std::string group = format_text("{}{{1,4}}", kHex);
  std::string forms = format_text("({0}:){{6}}({0}:{0}|{1})", group, ipv4());
  for (int before = 0; before <= 7; ++before) {
    const int room = 7 - before;
    std::string after;
    if (room >= 1) after += format_text("|({0}:){{0,{1}}}{0}", group, room - 1);
    if (room >= 2) after += format_text("|({}:){{0,{}}}{}", group, room - 2, ipv4());
    const std::string head = before > 0 ? format_text("({}:){{{}}}", group, before) : ":";
    forms += format_text("|{}:({})", head, after);
  }
  return forms;
}

std::string email() {
  return format_text(R"({0}(\.{0})*@{1}(\.{1})+)", "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+", kLabel);
}

// RFC 3986. A character of a URI is unreserved, a sub-delimiter, an escape, or one of `more`.
std::string uri_char(std::string_view more) {
  return format_text("([A-Za-z0-9._~!$&'()*+,;={}-]|%{}{{2}})", more, kHex);
}

std::string uri(bool may_be_relative) {
  const std::string path = uri_char(":@/") + "*";
  const std::string authority =
      format_text(R"(//({}*@)?({}*|\[[0-9A-Fa-f:.]+\])(:[0-9]{{1,5}})?(/{})?)", uri_char(":"),
                  uri_char(""), path);
  std::string start = format_text("[A-Za-z][A-Za-z0-9+.-]*:({}|(?!//){})", authority, path);
  if (may_be_relative) start += format_text("|{}|(?!//){}*(/{})?", authority, uri_char("@"), path);
  return format_text(R"(({0})(\?{1}*)?(#{1}*)?)", start, uri_char(":@/?"));
}

// RFC 6570.
std::string uri_template() {
  const std::string variable =
      format_text(R"({0}(\.?{0})*(:[1-9][0-9]{{0,3}}|\*)?)", format_text(R"((\w|%{}{{2}}))", kHex));
  return format_text(R"(({0}|\{{[+#./;?&]?{1}(,{1})*\}})*)", uri_char(R"(:@/?#\[\])"), variable);
}

std::string uuid(std::string_view version, std::string_view variant) {
  return format_text("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", kHex, version, variant);
}

std::string unanchored(std::string_view format) {
  if (format == "date") return date();
  if (format == "time") return time();
  if (format == "date-time") return date() + "T" + time();
  if (format == "duration") return duration();
  if (format == "email") return email();
  if (format == "hostname") return format_text(R"({0}(\.{0})*)", kLabel);
  if (format == "ipv4") return ipv4();
  if (format == "ipv6") return ipv6();
  if (format == "uri" || format == "uri-reference") return uri(format != "uri");
  if (format == "uri-template") return uri_template();
  if (format == "json-pointer") return std::string(kPointer);
  if (format == "relative-json-pointer") return format_text("(0|[1-9][0-9]*)(#|{})", kPointer);
  if (format == "uuid") return uuid(kHex, kHex);
  if (format == "uuid4") return uuid("4", "[89ABab]");  // pydantic's
  return "";
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format) {
  const std::string pattern = unanchored(format);
  return pattern.empty() ? std::nullopt : std::optional(format_text("^({})$", pattern));
}

}  // namespace nybble::schema
