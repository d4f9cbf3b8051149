#pragma once

#include <exception>

#include "base/error.h"
#include "kernels/catalog/catalog.h"

namespace nybble {

// A kernel has failed in a way that this process cannot work around. After an illegal instruction
// or address, for one, a GPU runs nothing more.
class KernelFault : public Error {
 public:
  KernelFault(const KernelInfo& kernel, const std::exception& cause)
      : Error(format_text("the kernel {} stopped the device: {}", kernel.name, cause.what())),
        kernel_(&kernel) {}

  const KernelInfo& kernel() const { return *kernel_; }

 private:
  const KernelInfo* kernel_;
};

}  // namespace nybble
