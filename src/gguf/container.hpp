// What the GGUF reader and writer agree on.
//
// A file is "GGUF", u32 version, u64 tensor count, u64 key count, the keys, the tensor records, padding, the data.
//   string         u64 length, bytes
//   key            string, u32 type, value; an array's value is u32 element type, u64 count, elements
//   tensor record  string, u32 rank, u64 extents with K first, u32 format, u64 offset from the start of the data
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "nybble/nybble.h"

namespace nyb::gguf {

constexpr std::string_view kMagic = "GGUF";
constexpr uint32_t kVersion = 3;
constexpr uint32_t kArrayType = 9;
constexpr std::string_view kAlignmentKey = "general.alignment";
constexpr int64_t kDefaultAlignment = 32;

// Limits, far above what real models need. docs/limits.md lists them.
constexpr uint64_t kMostHeaderBytes = 128 << 20;
constexpr uint64_t kMostKeys = 1 << 16;
constexpr uint64_t kMostTensors = 1 << 17;  // over all of a model's shards
constexpr uint64_t kMostStrings = 1 << 21;  // over all of a file's values
constexpr uint64_t kMostStringsInArray = 1 << 20;
constexpr uint64_t kLongestKey = 65535;  // this limit is the format's own
constexpr uint64_t kLongestName = 255;   // the format allows 64, but diffusion models' files have longer names
constexpr int64_t kMostShards = 4096;
constexpr uint32_t kLargestAlignment = 1 << 20;

// A key and its value, in memory that someone else owns.
struct Entry {
  std::string_view key;
  nyb_value_type type;
  bool is_array;
  size_t count;
  const std::byte* numbers;
  std::vector<nyb_string> strings;
};

// The size of a number or a boolean. Refuses any other type.
size_t value_bytes(nyb_value_type type);

// Refuses an array of `count` strings that passes a limit, alone or with the `before` strings that the file has so far.
void check_string_count(uint64_t count, uint64_t before);

// Refuses booleans other than 0 and 1.
void check_booleans(const Entry& entry);

// The value of `kAlignmentKey`. The format asks for a multiple of 8, and ggml for a power of two; either will do.
int64_t alignment_of(const Entry& entry);

// The value of a key that must be one non-negative integer.
int64_t count_of(const Entry& entry);

}  // namespace nyb::gguf
