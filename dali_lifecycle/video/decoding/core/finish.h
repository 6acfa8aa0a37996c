// The sums of pixels.h on the CPU, a row at a time so that they use vector instructions.
#pragma once

#include <cstring>
#include <vector>

#include "transform.h"

// The loader picks the version for the machine. The thread sanitizer cannot start such functions.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define FOR_EACH_PROCESSOR [[gnu::target_clones("avx2", "default")]]
#else
#define FOR_EACH_PROCESSOR
#endif

namespace core {
namespace finishing {

using Lanes = int __attribute__((vector_size(LANES * sizeof(int)), aligned(4), may_alias));

// Filters `count` columns of a plane down to the row `y` of the result.
template <class Sample>
SHARED void filter_down(const Picture& picture, int plane, const Filter& rows, const int* words,
                        int y, int first_column, int count, int* __restrict line) {
  auto samples = [&](int tap) {
    int64_t row = words[rows.firsts + y] + tap;
    const unsigned char* start = picture.planes[plane] + row * picture.pitches[plane];
    return reinterpret_cast<const Sample*>(start) + first_column;
  };
  auto weight = [&](int tap) { return uint16_t(words[rows.weights + tap * rows.length + y]); };
  const int shift = picture.shift;
  if (rows.taps == 1) {
    const Sample* only = samples(0);
    for (int x = 0; x < count; x++) line[x] = only[x] << shift;
    return;
  }
  for (int tap = 0; tap < rows.taps; tap += 2) {
    bool pair = tap + 1 < rows.taps;
    const Sample *upper = samples(tap), *lower = samples(tap + pair);
    const uint16_t above = weight(tap), below = pair ? weight(tap + 1) : 0;
    const int keep = tap ? -1 : 0;
    for (int x = 0; x < count; x++) {
      line[x] = (line[x] & keep) + above * upper[x] + below * lower[x];
    }
  }
  for (int x = 0; x < count; x++) line[x] = rounded(line[x], shift);
}

// Filters a line along its length. Outputs whose samples lie close together share their loads.
SHARED void filter_across(const Filter& columns, const int* words, const int* line,
                          int* __restrict values) {
  const int *firsts = words + columns.firsts, taps = columns.taps, length = columns.length;
  auto at = [](const int* address) { return reinterpret_cast<const Lanes*>(address); };
  for (int x = 0; x < length; x += LANES) {
    const int *start = line + (firsts[x] - firsts[0]), *weights = words + columns.weights + x;
    const Lanes places = *at(firsts + x) - firsts[x];
    const int spread = firsts[x + LANES - 1] - firsts[x];
    Lanes sum = Lanes{} + HALF_WEIGHT;
    for (int tap = 0; tap < taps; tap++, start++, weights += length) {
      Lanes picked;
      if (spread < LANES) {
        picked = __builtin_shuffle(*at(start), places);
      } else if (spread < 2 * LANES) {
        picked = __builtin_shuffle(*at(start), *at(start + LANES), places);
      } else {
        picked = Lanes{start[places[0]], start[places[1]], start[places[2]], start[places[3]],
                       start[places[4]], start[places[5]], start[places[6]], start[places[7]]};
      }
      sum += picked * *at(weights);
    }
    *reinterpret_cast<Lanes*>(values + x) = sum >> WEIGHT_BITS;
  }
}

template <int ITEMSIZE>
SHARED void store_row(const Transform& transform, const uint8_t* __restrict levels, int length,
                      int64_t channel_step, unsigned char* __restrict row) {
  const int64_t step = transform.column_step, width = transform.width;
  if (ITEMSIZE == 1 && step == 3) {
    for (int64_t x = 0; x < width; x++) {
      for (int channel = 0; channel < 3; channel++) {
        row[3 * x + channel] = levels[channel * length + x];
      }
    }
    return;
  }
  for (int channel = 0; channel < 3; channel++, levels += length, row += channel_step) {
    if (ITEMSIZE == 1 && step == 1) {
      std::memcpy(row, levels, width);
      continue;
    }
    const unsigned long long* table = transform.table[channel];
    for (int64_t x = 0; x < width; x++) store(row + x * step, ITEMSIZE, table[levels[x]]);
  }
}

}  // namespace finishing

inline Picture planar_picture(const unsigned char* const* planes, const int* pitches,
                              const Format& format) {
  Picture picture{{}, {}, 1, format.depth > 8, 16 - format.depth};
  std::copy_n(planes, 3, picture.planes);
  std::copy_n(pitches, 3, picture.pitches);
  return picture;
}

// Writes one frame from a picture with three separate planes. `channel_step` is given apart,
// because a frame on its way to the GPU is packed more tightly than it will lie there.
FOR_EACH_PROCESSOR inline void finish_picture(const Picture& picture, const Transform& transform,
                                              int64_t channel_step, unsigned char* frame) {
  using namespace finishing;
  const int *words = words_of(transform), length = transform.columns[0].length;
  int first[2], count[2];
  for (int chroma : {0, 1}) {
    const Filter& columns = transform.columns[chroma];
    first[chroma] = words[columns.firsts];
    count[chroma] = words[columns.firsts + length - 1] + columns.taps - first[chroma];
  }
  std::vector<int> line(std::max(count[0], count[1]) + 2 * LANES), planes(3 * length);
  std::vector<uint8_t> levels(3 * length);

  for (int y = 0; y < transform.height; y++) {
    for (int plane = 0; plane < 3; plane++) {
      const int kind = plane > 0;
      const Filter& rows = transform.rows[kind];
      if (picture.wide) {
        filter_down<uint16_t>(picture, plane, rows, words, y, first[kind], count[kind], &line[0]);
      } else {
        filter_down<uint8_t>(picture, plane, rows, words, y, first[kind], count[kind], &line[0]);
      }
      filter_across(transform.columns[kind], words, line.data(), &planes[plane * length]);
    }
    for (int channel = 0; channel < 3; channel++) {
      const int *values = planes.data(), *source = transform.matrix[channel];
      const int row[4] = {source[0], source[1], source[2], source[3]};
      uint8_t* out = &levels[channel * length];
      for (int x = 0; x < length; x++) {
        out[x] = level_of(row, values[x], values[length + x], values[2 * length + x]);
      }
    }
    unsigned char* row = frame + transform.origin + y * transform.row_step;
    switch (transform.itemsize) {
      case 1:
        store_row<1>(transform, levels.data(), length, channel_step, row);
        break;
      case 2:
        store_row<2>(transform, levels.data(), length, channel_step, row);
        break;
      case 4:
        store_row<4>(transform, levels.data(), length, channel_step, row);
        break;
      default:
        store_row<8>(transform, levels.data(), length, channel_step, row);
    }
  }
}

}  // namespace core
