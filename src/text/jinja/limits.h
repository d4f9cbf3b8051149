// A template is a program from the internet, so everything that it can use is bounded.
#pragma once

#include <cstddef>

namespace nybble::jinja {

constexpr size_t kMaxSourceBytes = 1 << 20;
constexpr int kMaxSyntaxDepth = 100;       // brackets and blocks inside each other
constexpr int kMaxExpressionHeight = 500;  // a + b + c + ... counts each operator
constexpr int kMaxEvaluationDepth = 1500;  // a recursive macro takes 3 or more a call
constexpr int kMaxValueDepth = 256;        // lists and dicts inside each other
constexpr size_t kMaxSteps = 100'000'000;  // one expression, one item, or kBytesPerStep of text
constexpr size_t kBytesPerStep = 64;
constexpr size_t kMaxTextBytes = 128 << 20;  // any one string, the output included
constexpr size_t kMaxItems = 4 << 20;        // any one list
constexpr size_t kMaxLiveBytes = 1 << 30;
constexpr size_t kMaxRangeItems = 100'000;  // as in jinja2's sandbox

// Counts what this thread spends while the budget exists. Without one, spending is free.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  static void spend_steps(size_t steps);

 private:
  friend class MemoryCharge;
  size_t steps_ = 0;
  size_t live_bytes_ = 0;
};

// Holds `bytes` of this thread's budget, which must outlive it.
class MemoryCharge {
 public:
  explicit MemoryCharge(size_t bytes);
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge();

  void resize(size_t bytes);

 private:
  Budget* budget_;
  size_t bytes_ = 0;
};

void check_text_size(size_t bytes);
void check_item_count(size_t items);

// One level of recursion.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit);
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace nybble::jinja
