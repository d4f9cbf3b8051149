// A mixture of experts in the place of an MLP. The routing never leaves the device.
#pragma once

#include <vector>

#include "models/layers.h"

namespace nybble {

// Reads Buffer::normed and adds its result to Buffer::residual.
class Mixture {
 public:
  Mixture(Blueprint& blueprint, const ModulePath& path, const ExpertsConfig& config);
  void forward(const ResidentModel& model, int rows, const RmsNorm& norm) const;

 private:
  // Experts of one width and format. A shared expert that differs from the others has its own.
  struct Stack {
    RouteShape shape;
    int first_logit;
    int inner_stride;
    OpId route;
    OpId gate_up;
    OpId down;
    OpId combine;
    MatrixId gate_up_matrix;
    MatrixId down_matrix;
  };
  struct Experts;
  void add_stack(Blueprint& blueprint, const ModulePath& path, const RouteShape& shape,
                 int first_logit, Experts experts);

  int hidden_;
  Projection router_;
  std::vector<Stack> stacks_;
};

}  // namespace nybble
