// As libcuda.so.1, a driver for CUDA 12.8 whose cuInit returns $STAND_IN_CUINIT, or 0.
#include <cstdlib>
#include <string>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) {
  const char* result = std::getenv("STAND_IN_CUINIT");
  return result != nullptr ? std::stoi(result) : 0;
}

extern "C" int cuDriverGetVersion(int* version) {
  *version = 12080;
  return 0;
}
// NOLINTEND(readability-identifier-naming)
