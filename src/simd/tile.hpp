#pragma once

namespace nyb {

// The sums that a kernel keeps in registers: activation rows by vectors of outputs.
struct Tile {
  int rows;
  int vectors;
};

// What suits one instruction set's registers.
struct Tiles {
  // Up to this many rows, unpacking codes in registers beats unpacking them to memory once.
  int few_rows;
  int few_plain_rows = few_rows;  // where the codes are plain nibbles or bytes

  Tile narrow;         // for few rows
  Tile flat = {1, 4};  // in its place, where one tile covers all the rows
  Tile wide;           // for codes unpacked to bytes
  Tile floats;
};

}  // namespace nyb
