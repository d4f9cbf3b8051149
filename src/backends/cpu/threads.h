#pragma once

#include <functional>

namespace nybble::cpu {

class Threads {
 public:
  explicit Threads(int count) : count_(count) {}
  int count() const { return count_; }
  void run(int tasks, const std::function<void(int task)>& work) {
    for (int task = 0; task < tasks; ++task) work(task);
  }

 private:
  int count_;
};

}  // namespace nybble::cpu
