// A library of the system's, which is loaded only when it is needed, and then stays.
#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "base/error.h"

namespace nybble {

class SystemLibrary {
 public:
  // Becomes a pointer to any function.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  // `sonames` are what different distributions call it.
  SystemLibrary(std::initializer_list<const char*> sonames) {
    for (const char* soname : sonames) {
      if (handle_ == nullptr) handle_ = dlopen(name_ = soname, RTLD_NOW | RTLD_LOCAL);
    }
  }

  bool is_installed() const { return handle_ != nullptr; }

  Symbol operator[](const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) fail("{} has no {}; update it", name_, symbol);
    return {address};
  }

 private:
  const char* name_ = "";
  void* handle_ = nullptr;
};

}  // namespace nybble
