// A reader turns one exporter's tensors for a matrix into the one description of a weight.
// To add a format, write its reader and list it in reader.cpp.
#pragma once

#include <memory>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/stored_matrix.h"
#include "checkpoint/formats/window.h"

namespace nybble {

struct FormatReader {
  // Goes by the names and data types of the tensors.
  bool (*recognizes)(const StoredMatrix&);
  // Checks the headers, and marks as used each tensor that `read` needs.
  WeightFormat (*describe)(const StoredMatrix&);
  // Checks and converts the values in the matrix's Window. `format` is what `describe` returned.
  WeightPart (*read)(const StoredMatrix&, const WeightFormat& format);
};

extern const FormatReader kPlainReader;
extern const FormatReader kFp8Reader;
extern const FormatReader kModelOptNvfp4Reader;
extern const FormatReader kCompressedTensorsNvfp4Reader;
extern const FormatReader kMxfp4Reader;
extern const FormatReader kAlternatingStackReader;
extern const FormatReader kScaledStackReader;
extern const FormatReader kAwqReader;
extern const FormatReader kGptqReader;
extern const FormatReader kCompressedTensorsInt4Reader;
extern const FormatReader kModelOptInt4Reader;

// Throws, naming the format if it is known, when there is no reader for the matrix.
const FormatReader& reader_for(const StoredMatrix& matrix);

bool may_map_input(const StoredMatrix& matrix);  // by the names of its tensors
// Only this marks the tensors that make a map as used, so a model cannot overlook them.
std::optional<InputMap> input_map_of(const StoredMatrix& matrix, const WeightFormat& format);

// Throws if the configs declare another type of element than `format`, which `values` are in.
void expect_declared(const StoredMatrix& matrix, const WeightFormat& format, const Tensor& values);
void expect_width(const StoredMatrix& matrix, const char* format, int multiple);

// `format`, which `values` are stored in, with the precision of its activations. They are narrowed
// only where the configs say so and the tensor `input_scale` is usable: 16 bits suit any weights.
WeightFormat with_activations(const StoredMatrix& matrix, WeightFormat format, const Tensor& values,
                              const char* input_scale);

// The matrix's window of MXFP4, as NVFP4. The tensors hold `parts` matrices, whose rows alternate.
WeightPart convert_mxfp4(const StoredMatrix& matrix, const Tensor& values, const Tensor& scales,
                         int parts = 1, int part = 0);

// The matrix's window of MXFP8, as FP8 with a scale for each kFp8Block columns of a row.
WeightPart convert_mxfp8(const Matrix& matrix, const Tensor& values, const Tensor& scales,
                         int parts, int part);

// BF16 and FP16 as they are, and FP32 as BF16.
WeightPart convert_floats(const Matrix& matrix, const Tensor& values, const Cells& cells);

// One expert's part of a tensor whose first dimension counts them.
Tensor expert_of(Tensor stack, const StackSlice& place);

// Uninitialized memory that `part` keeps alive from now on, with what it kept before.
uint8_t* add_buffer(WeightPart& part, size_t bytes);

}  // namespace nybble
