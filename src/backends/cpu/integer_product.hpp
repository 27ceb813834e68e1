// Weights in a block format times quantized activations.
//
// Within a block all sums are exact integers, so their order is free. Each output then has one f32 sum, which takes
// one block after another in order of k:
//   term = float(sum of products) * scale
//   term = fma(float(sum that the offset multiplies), +-offset, term)     if the format has an offset
//   sum  = fma(term, activation scale, sum)
// A scale with the range of an f32 could overflow that term, so there the scales meet first:
//   sum  = fma(float(sum of products), scale * activation scale, sum)
// Nothing else rounds, so the tile's shape, the layout and the instruction set cannot change a bit.
#pragma once

#include "backends/cpu/activations.hpp"
#include "backends/cpu/block_chunk.hpp"

namespace nyb::NYB_TARGET {

// One block of a tile. `Weights` is a Block or a PackedBlock.
template <Geometry kGeometry, Tile kTile>
class IntegerTile {
 public:
  // `x` is the tile's first row, and `block` counts within its chunk.
  NYB_INLINE IntegerTile(const ActivationChunk<kGeometry>* x, int64_t block)
      : x_(x), block_(kGeometry.size == kChunkDepth ? 0 : block) {}

  template <class Weights>
  NYB_INLINE void add_group(const Weights* weights, int group) {
    NYB_UNROLL
    for (int first = 0; first < kGroupQuads; first += kRunQuads) add_run(weights, group, first);
  }

  template <class Weights>
  NYB_INLINE void add_to(const Weights* weights, TileSums<kTile>& sums) const {
    NYB_UNROLL
    for (int v = 0; v < kTile.vectors; ++v) {
      const F32 scale = scale_of<kGeometry>(weights[v].half(0));
      const F32 early = kGeometry.exponent_scale ? splat(1.0F) : scale;
      const F32 late = kGeometry.exponent_scale ? scale : splat(1.0F);
      F32 terms[kTile.rows];
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) terms[r] = to_float(totals_[r][v]) * early;
      if constexpr (kGeometry.has_offset()) add_offsets(weights[v], terms);
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) sums.add_product(r, v, terms[r], late * splat(x_[r].scales[block_]));
    }
  }

 private:
  using Dot = DotFor<kGeometry>;
  static constexpr int kGroupSize = kGeometry.group_size();
  static constexpr int kGroupQuads = kGroupSize / 4;
  static constexpr int kRunQuads = smaller(kGroupQuads, Dot::kMostQuads);
  static_assert(kGroupQuads % kRunQuads == 0 && (kGeometry.has_offset() || kRunQuads == kGroupQuads),
                "Dot::start covers a whole group");

  // As many of a group's quads as a partial sum can take.
  template <class Weights>
  NYB_INLINE void add_run(const Weights* weights, int group, int first) {
    const int64_t chunk_group = block_ * kGeometry.groups + group;
    U32 partials[kTile.rows][kTile.vectors];
    NYB_UNROLL
    for (int r = 0; r < kTile.rows; ++r) {
      NYB_UNROLL
      for (int v = 0; v < kTile.vectors; ++v) {
        partials[r][v] = kGeometry.has_offset() ? U32{} : splat(x_[r].starts[chunk_group]);
      }
    }
    NYB_UNROLL
    for (int quad = first; quad < first + kRunQuads; ++quad) {
      U32 codes[kTile.vectors];
      NYB_UNROLL
      for (int v = 0; v < kTile.vectors; ++v) codes[v] = weights[v].entries(group * kGroupQuads + quad);
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) {
        const U32 activations = splat(load<uint32_t>(x_[r].codes + chunk_group * kGroupSize + 4 * quad));
        NYB_UNROLL
        for (int v = 0; v < kTile.vectors; ++v) partials[r][v] = Dot::add(partials[r][v], codes[v], activations);
      }
    }
    NYB_UNROLL
    for (int v = 0; v < kTile.vectors; ++v) {
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) {
        if constexpr (kGeometry.grouped()) {
          totals_[r][v] = settled(totals_[r][v] + Dot::finish(partials[r][v], weights[v].factor(group)));
        } else {
          totals_[r][v] += Dot::finish(partials[r][v]);
        }
      }
    }
  }

  template <class Weights>
  NYB_INLINE void add_offsets(const Weights& weights, F32* terms) const {
    const F32 offset = from_half(weights.half(1));
    if constexpr (kGeometry.grouped()) {
      U32 totals[kTile.rows] = {};
      NYB_UNROLL
      for (int group = 0; group < kGeometry.groups; group += 2) {
        const U32 pair = weights.factor(kGeometry.groups + group) | weights.factor(kGeometry.groups + group + 1) << 16;
        NYB_UNROLL
        for (int r = 0; r < kTile.rows; ++r) {
          totals[r] = dot_pairs(totals[r], pair, splat(load<uint32_t>(x_[r].sums + block_ * kGeometry.groups + group)));
        }
      }
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) terms[r] = fma(to_float(totals[r]), -offset, terms[r]);
    } else {
      NYB_UNROLL
      for (int r = 0; r < kTile.rows; ++r) terms[r] = fma(splat(x_[r].float_sums[block_]), offset, terms[r]);
    }
  }

  const ActivationChunk<kGeometry>* x_;
  int64_t block_;
  U32 totals_[kTile.rows][kTile.vectors] = {};
};

// Few rows: the time goes to reading weights, so they stream once, in order, and are unpacked in registers.
template <Geometry kGeometry, Tile kTile>
[[gnu::noinline]] void multiply_narrow(const Strip strip, int row, int vector) {
  constexpr int kChunkBlocks = kChunkDepth / kGeometry.size;
  Lookahead lookahead = Lookahead::streaming(packed_block<kGeometry>(strip, vector, 0).block,
                                             PanelLayout<kGeometry>::kBytes / kGeometry.groups);
  TileSums<kTile> sums(strip, row, vector);
  for (int64_t block = 0; block < strip.k / kGeometry.size; ++block) {
    PackedBlock<kGeometry> weights[kTile.vectors];
    NYB_UNROLL
    for (int v = 0; v < kTile.vectors; ++v) weights[v] = packed_block<kGeometry>(strip, vector + v, block);
    const auto* x = chunk_at<ActivationChunk<kGeometry>>(strip, block / kChunkBlocks) + row;
    IntegerTile<kGeometry, kTile> tile(x, block % kChunkBlocks);
    NYB_UNROLL
    for (int group = 0; group < kGeometry.groups; ++group) {
      lookahead.step<1>();
      tile.add_group(weights, group);
    }
    tile.add_to(weights, sums);
  }
}

// Many rows: the time goes to arithmetic, so a chunk is unpacked once for all of them.
template <Geometry kGeometry, Tile kTile>
[[gnu::noinline]] void multiply_wide(const Strip& strip, const UnpackedChunk<kGeometry>& chunk, int64_t first, int row,
                                     int vector) {
  const auto* x = chunk_at<ActivationChunk<kGeometry>>(strip, first / kChunkDepth) + row;
  const int blocks = kGeometry.size == kChunkDepth ? 1 : chunk_depth(strip, first) / kGeometry.size;
  TileSums<kTile> sums(strip, row, vector);
  for (int64_t block = 0; block < blocks; ++block) {
    const Block<kGeometry>* weights = &chunk.blocks[block][vector];
    IntegerTile<kGeometry, kTile> tile(x, block);
#pragma GCC unroll 1
    for (int group = 0; group < kGeometry.groups; ++group) tile.add_group(weights, group);
    tile.add_to(weights, sums);
  }
}

template <class Format>
void multiply_integers(const Strip& strip) {
  constexpr Geometry kGeometry = Format::kGeometry;
  if (is_packed(strip) && strip.rows <= kTiles.few_rows) {
    return for_each_tile<kTiles.narrow>(strip.rows, vectors_of(strip), [&]<Tile kTile>(int row, int vector) {
      multiply_narrow<kGeometry, kTile>(strip, row, vector);
    });
  }
  constexpr Tile kWide = kGeometry.grouped() ? kTiles.wide_grouped : kTiles.wide;
  Lookahead lookahead = Lookahead::next_strip(strip, strip.k / kGeometry.size * vectors_of(strip));
  UnpackedChunk<kGeometry> chunk;
  for (int64_t first = 0; first < strip.k; first += kChunkDepth) {
    chunk.template fill<Format>(strip, first, lookahead);
    if constexpr (kGeometry.has_table) chunk.look_up(strip, first);
    for_each_tile<kWide>(strip.rows, vectors_of(strip), [&]<Tile kTile>(int row, int vector) {
      multiply_wide<kGeometry, kTile>(strip, chunk, first, row, vector);
    });
  }
}

}  // namespace nyb::NYB_TARGET
