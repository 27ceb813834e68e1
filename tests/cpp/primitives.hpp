// The primitives of src/simd behind types that are the same at every vector width, so that a test can compare them.
#pragma once

#include <cstdint>

namespace nyb {

// As many words as the widest vector has lanes.
constexpr int kBatchWords = 16;
struct Batch {
  uint32_t words[kBatchWords];
};

// Takes any bits, and brings them within what the primitive allows.
struct Primitive {
  const char* name;
  void (*run)(const Batch& a, const Batch& b, const Batch& c, Batch& out);
};

constexpr int kDotQuads = 64;
struct DotOperands {
  Batch codes[kDotQuads];
  int8_t activations[kDotQuads][4];
  Batch factors;
};

struct DotSums {
  Batch plain;
  Batch scaled;        // by the factors
  Batch started_late;  // with start() added after finish(), where scalar.hpp allows that
};

// Sums all the quads, in runs of the greatest length that the Dot allows.
struct DotKind {
  int bits;
  int zero;
  void (*run)(const DotOperands& operands, DotSums& sums);
};

// Each list ends in an entry of zeros.
struct Primitives {
  const Primitive* simple;
  const DotKind* dots;
};

}  // namespace nyb
