// A strip's weights in a block format.
#pragma once

#include "backends/cpu/panel.hpp"
#include "backends/cpu/strip.hpp"
#include "formats/list.hpp"

namespace nyb::NYB_TARGET {

template <Geometry kGeometry>
NYB_INLINE PackedBlock<kGeometry> packed_block(const Strip& strip, int vector, int64_t block) {
  const int output = vector * kLanes;
  return {strip.weights + output / kPanelRows * strip.stride_bytes + block * PanelLayout<kGeometry>::kBytes,
          output % kPanelRows};
}

// One chunk of a strip's weights with a byte for each code, from any layout. It stays in the first-level cache
// while every activation row passes over it.
template <Geometry kGeometry>
struct UnpackedChunk {
  Block<kGeometry> blocks[kChunkDepth / kGeometry.size][kStripVectors];

  // Takes one step of `lookahead` per block and vector.
  template <class Format>
  void fill(const Strip& strip, int64_t first, Lookahead& lookahead) {
    const int64_t first_block = first / kGeometry.size;
    const int count = chunk_depth(strip, first) / kGeometry.size;
    for (int vector = 0; vector < vectors_of(strip); ++vector) {
      const auto read = [&]<class Layout>() NYB_INLINE_LAMBDA {
        if (strip.matrix->layout != Layout::kId) return;
        const int output = vector * kLanes;
        const Layout stored(*strip.matrix, {strip.first_output + output, first_block, strip.outputs - output, false});
        for (int i = 0; i < count; ++i) {
          lookahead.step();
          stored.read(i, blocks[i][vector]);
        }
      };
      if (is_packed(strip)) {
        for (int i = 0; i < count; ++i) {
          lookahead.step();
          packed_block<kGeometry>(strip, vector, first_block + i).unpack(blocks[i][vector]);
        }
      } else {
        read.template operator()<Rows<Format>>();
        OtherLayouts::for_each_of<Format>(read);
      }
    }
  }

  // Replaces the codes by their entries in the format's table.
  void look_up(const Strip& strip, int64_t first) {
    for (int i = 0; i < chunk_depth(strip, first) / kGeometry.size; ++i) {
      for (int vector = 0; vector < vectors_of(strip); ++vector) {
        NYB_UNROLL
        for (U32& quad : blocks[i][vector].quads) quad = entries_of<kGeometry>(quad);
      }
    }
  }
};

}  // namespace nyb::NYB_TARGET
