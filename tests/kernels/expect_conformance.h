#pragma once

#include <gtest/gtest.h>

#include "kernels/selftest/conformance.h"

namespace nybble {

inline void expect_conformance(Backend& backend, const ConformanceOptions& options) {
  const ConformanceSummary summary = run_conformance(
      backend, options,
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0) << options.filter;
}

}  // namespace nybble
