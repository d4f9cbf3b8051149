#include "cli/line_editor.h"

#include <histedit.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <cstdio>
#include <cwchar>

#include "base/system_library.h"

namespace nybble::cli {
namespace {

constexpr int kHistoryEntries = 1000;
// In bracketed paste mode, a terminal puts these around what is pasted.
constexpr const char* kPasteStart = "\x1B[200~";
constexpr std::wstring_view kPasteEnd = L"\x1B[201~";

const SystemLibrary& libedit_library() {
  static const SystemLibrary kLibrary{"libedit.so.2", "libedit.so.0"};
  return kLibrary;
}

struct Libedit {
  const SystemLibrary& library = libedit_library();
  decltype(&el_init) init = library["el_init"];
  decltype(&el_end) end = library["el_end"];
  decltype(&el_set) set = library["el_set"];
  decltype(&el_get) get = library["el_get"];
  decltype(&el_gets) gets = library["el_gets"];
  decltype(&el_wgetc) wgetc = library["el_wgetc"];
  decltype(&el_wline) wline = library["el_wline"];
  decltype(&el_winsertstr) winsertstr = library["el_winsertstr"];
  decltype(&::history_init) history_init = library["history_init"];
  decltype(&::history_end) history_end = library["history_end"];
  decltype(&::history) history = library["history"];
};

const Libedit& libedit() {
  static const Libedit kFunctions;
  return kFunctions;
}

// Line ends become LF, and other control characters but tabs are dropped.
std::wstring pasted_text(std::wstring_view raw) {
  std::wstring text;
  wchar_t previous = 0;
  for (const wchar_t letter : raw) {
    if (letter == L'\r' || (letter == L'\n' && previous != L'\r')) text += L'\n';
    if (letter == L'\t' || (letter >= L' ' && (letter < 0x7F || letter >= 0xA0))) text += letter;
    previous = letter;
  }
  return text;
}

class LibeditEditor : public LineEditor {
 public:
  LibeditEditor() {
    HistEvent event;
    libedit_.history(history_, &event, H_SETSIZE, kHistoryEntries);
    libedit_.history(history_, &event, H_SETUNIQUE, 1);
    set(EL_HIST, libedit_.history, history_);
    set(EL_CLIENTDATA, this);
    set(
        EL_PROMPT, +[](EditLine*) { return "> "; });
    set(EL_EDITOR, "emacs");
    set(EL_SIGNAL, 1);
    // Ctrl-C and Ctrl-Z come as keys, and a paste's line ends come as they are.
    set(EL_SETTY, "-d", "-isig", "-icrnl", "-inlcr", nullptr);
    set(EL_BIND, "^R", "em-inc-search-prev", nullptr);
    set(EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    set(EL_BIND, "\x1B[3~", "ed-delete-next-char", nullptr);
    set(EL_BIND, "\x1B[1;5C", "em-next-word", nullptr);
    set(EL_BIND, "\x1B[1;5D", "ed-prev-word", nullptr);
    bind<&LibeditEditor::paste>(kPasteStart, "paste");
    bind<&LibeditEditor::new_line>("\x1B\r", "new-line");
    bind<&LibeditEditor::interrupt>("^C", "interrupt");
    bind<&LibeditEditor::suspend>("^Z", "suspend");
  }
  LibeditEditor(const LibeditEditor&) = delete;
  LibeditEditor& operator=(const LibeditEditor&) = delete;

  ~LibeditEditor() override {
    libedit_.end(editor_);
    libedit_.history_end(history_);
    uselocale(outer_locale_);
    if (utf8_ != nullptr) freelocale(utf8_);
  }

  std::optional<std::string> read() override {
    dropped_ = false;
    set(EL_PREP_TERM, 1);  // libedit would show the prompt first, and lose a key that came between.
    mark_pastes(true);
    int count = 0;
    const char* line = libedit_.gets(editor_, &count);
    mark_pastes(false);
    if (line == nullptr || dropped_) std::fputs("\n", screen_);
    std::fflush(screen_);
    if (dropped_) return "";
    if (line == nullptr) return std::nullopt;
    std::string text = line;
    if (text.ends_with('\n')) text.pop_back();
    HistEvent event;
    if (!text.empty()) libedit_.history(history_, &event, H_ENTER, text.c_str());
    return text;
  }

  bool interrupted() const override { return interrupted_; }

 private:
  template <class... Values>
  void set(int option, Values... values) {
    libedit_.set(editor_, option, values...);
  }

  template <unsigned char (LibeditEditor::*Action)()>
  void bind(const char* keys, const char* name) {
    set(
        EL_ADDFN, name, name, +[](EditLine* editor, wint_t /*key*/) {
          void* self = nullptr;
          libedit().get(editor, EL_CLIENTDATA, &self);
          return (static_cast<LibeditEditor*>(self)->*Action)();
        });
    set(EL_BIND, keys, name, nullptr);
  }

  void mark_pastes(bool on) {
    if (isatty(fileno(screen_)) != 0) std::fputs(on ? "\x1B[?2004h" : "\x1B[?2004l", screen_);
    std::fflush(screen_);
  }

  unsigned char paste() {
    std::wstring raw;
    for (wchar_t letter = 0; !raw.ends_with(kPasteEnd); raw += letter) {
      if (libedit_.wgetc(editor_, &letter) != 1) return CC_EOF;
    }
    raw.resize(raw.size() - kPasteEnd.size());
    libedit_.winsertstr(editor_, pasted_text(raw).c_str());
    return CC_REFRESH;
  }

  unsigned char new_line() {
    libedit_.winsertstr(editor_, L"\n");
    return CC_REFRESH;
  }

  unsigned char interrupt() {
    const LineInfoW* line = libedit_.wline(editor_);
    (line->lastchar == line->buffer ? interrupted_ : dropped_) = true;
    return CC_EOF;
  }

  unsigned char suspend() {
    mark_pastes(false);
    std::raise(SIGTSTP);
    mark_pastes(true);
    set(EL_PREP_TERM, 1);
    return CC_REDISPLAY;
  }

  const Libedit& libedit_ = libedit();
  // libedit reads the locale's encoding, and all of Nybble's text is UTF-8.
  locale_t utf8_ = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  locale_t outer_locale_ = uselocale(utf8_);
  FILE* screen_ = isatty(STDOUT_FILENO) != 0 ? stdout : stderr;
  EditLine* editor_ = libedit_.init("nybble", stdin, screen_, stderr);
  ::History* history_ = libedit_.history_init();
  bool dropped_ = false;  // the line, by Ctrl-C
  bool interrupted_ = false;
};

}  // namespace

std::unique_ptr<LineEditor> LineEditor::open() {
  return libedit_library().is_installed() ? std::make_unique<LibeditEditor>() : nullptr;
}

}  // namespace nybble::cli
