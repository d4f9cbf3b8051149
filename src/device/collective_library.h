// NCCL, or on AMD RCCL. It is loaded at run time, and only for a model on several GPUs.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/backend.h"

namespace nybble {

class CollectiveLibrary {
 public:
  // Each rank has a GPU of its own, and outlives this. Throws, with the remedy, if the library is
  // not installed or cannot connect them.
  explicit CollectiveLibrary(std::span<Backend* const> ranks);
  CollectiveLibrary(const CollectiveLibrary&) = delete;
  CollectiveLibrary& operator=(const CollectiveLibrary&) = delete;
  // The graphs that recorded its calls must be gone, and all its work done.
  ~CollectiveLibrary();

  const std::string& name() const { return name_; }  // "NCCL 2.27.7"
  // As Communicator::library_sum, from that rank's own thread. A graph may record it.
  void sum(int rank, void* values, size_t count) const;
  // Ends the kernels that still wait. It does not wait itself, and no sum may follow.
  void abandon();

 private:
  struct Functions;

  void check(int result, const char* action) const;

  std::shared_ptr<const Functions> functions_;
  std::vector<Backend*> ranks_;
  std::vector<void*> communicators_;
  std::string name_;
};

}  // namespace nybble
