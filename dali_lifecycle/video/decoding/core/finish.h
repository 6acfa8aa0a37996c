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
  auto weight = [&](int tap) { return int16_t(words[rows.weights + tap * rows.length + y]); };
  const int shift = picture.shift;
  if (rows.taps == 1) {
    const Sample* only = samples(0);
    for (int x = 0; x < count; x++) line[x] = only[x] << shift;
    return;
  }
  if (rows.taps == 2) {
    const Sample *upper = samples(0), *lower = samples(1);
    const int above = weight(0) * (1 << shift), below = weight(1) * (1 << shift);
    for (int x = 0; x < count; x++) line[x] = rounded(above * upper[x] + below * lower[x], 0);
    return;
  }
  std::fill_n(line, count, 0);
  for (int tap = 0; tap < rows.taps; tap++) {
    const Sample* row = samples(tap);
    const int factor = weight(tap);
    for (int x = 0; x < count; x++) line[x] += factor * row[x];
  }
  for (int x = 0; x < count; x++) line[x] = rounded(line[x], shift);
}

// Filters `LINES` lines along their length. Outputs whose samples lie close share their loads.
template <int LINES, int KNOWN_TAPS = 0>
SHARED void filter_across(const Filter& columns, const int* words, const int* lines,
                          int64_t line_step, int* __restrict values) {
  const int* firsts = words + columns.firsts;
  const int64_t taps = KNOWN_TAPS ? KNOWN_TAPS : columns.taps, length = columns.length;
  auto at = [](const int* address) { return reinterpret_cast<const Lanes*>(address); };
  for (int64_t x = 0; x < length; x += LANES) {
    const int* weights = words + columns.weights + x;
    const Lanes places = *at(firsts + x) - firsts[x];
    const int spread = firsts[x + LANES - 1] - firsts[x];
    for (int line = 0; line < LINES; line++) {
      const int* start = lines + line * line_step + (firsts[x] - firsts[0]);
      Lanes sum = Lanes{} + HALF_WEIGHT;
      if (spread < LANES) {
        for (int64_t tap = 0; tap < taps; tap++) {
          sum += __builtin_shuffle(*at(start + tap), places) * *at(weights + tap * length);
        }
      } else if (spread < 2 * LANES) {
        for (int64_t tap = 0; tap < taps; tap++) {
          Lanes picked = __builtin_shuffle(*at(start + tap), *at(start + tap + LANES), places);
          sum += picked * *at(weights + tap * length);
        }
      } else {
        for (int64_t tap = 0; tap < taps; tap++) {
          Lanes picked;
          for (int lane = 0; lane < LANES; lane++) picked[lane] = start[tap + places[lane]];
          sum += picked * *at(weights + tap * length);
        }
      }
      *reinterpret_cast<Lanes*>(values + line * length + x) = sum >> WEIGHT_BITS;
    }
  }
}

// The columns that a filter reads.
struct Stretch {
  Stretch(const Filter& columns, const int* words)
      : first(words[columns.firsts]),
        count(words[columns.firsts + columns.length - 1] + columns.taps - first) {}
  int first, count;
};

// Resamples the row `y` of `PLANES` planes from `plane` on, by way of `lines`.
template <int PLANES>
SHARED void filter_row(const Picture& picture, const Transform& transform, int plane, int y,
                       std::vector<int>& lines, int* values) {
  const Filter &rows = transform.rows[plane > 0], &columns = transform.columns[plane > 0];
  const int* words = words_of(transform);
  const Stretch stretch(columns, words);
  const int64_t step = columns.copies ? columns.length : stretch.count + 2 * LANES;
  if (!columns.copies && int64_t(lines.size()) < PLANES * step) lines.resize(PLANES * step);
  for (int n = 0; n < PLANES; n++) {
    int* line = (columns.copies ? values : lines.data()) + n * step;
    if (picture.wide) {
      filter_down<uint16_t>(picture, plane + n, rows, words, y, stretch.first, stretch.count, line);
    } else {
      filter_down<uint8_t>(picture, plane + n, rows, words, y, stretch.first, stretch.count, line);
    }
  }
  if (columns.copies) return;
  if (columns.taps == 2) {
    filter_across<PLANES, 2>(columns, words, lines.data(), step, values);
  } else {
    filter_across<PLANES>(columns, words, lines.data(), step, values);
  }
}

// `levels` may be bytes only where no level is above 255.
template <class Level>
SHARED void colour_row(const Transform& transform, const int* __restrict values, int64_t length,
                       Level* __restrict levels) {
  const Levels rule = transform.levels;
  for (int channel = 0; channel < transform.channels; channel++, levels += length) {
    for (int64_t x = 0; x < length; x++) {
      levels[x] = level_of(rule, channel, values[x], values[length + x], values[2 * length + x]);
    }
  }
}

template <class Level>
SHARED void store_row(const Transform& transform, const Level* __restrict levels, int64_t length,
                      int64_t channel_step, unsigned char* __restrict row) {
  const int64_t step = transform.column_step, width = transform.width;
  const int itemsize = transform.itemsize;
  const bool plain_bytes = sizeof(Level) == 1 && !transform.has_table && itemsize == 1;
  if (plain_bytes && transform.channels == 3 && step == 3 && channel_step == 1) {
    for (int64_t x = 0; x < width; x++) {
      for (int channel = 0; channel < 3; channel++) {
        row[3 * x + channel] = levels[channel * length + x];
      }
    }
    return;
  }
  for (int n = 0; n < transform.channels; n++, levels += length, row += channel_step) {
    if (plain_bytes && step == 1) {
      std::memcpy(row, levels, width);
    } else if (transform.has_table) {
      const unsigned long long* table = transform.table[n];
      for (int64_t x = 0; x < width; x++) store(row + x * step, itemsize, table[levels[x]]);
    } else {
      for (int64_t x = 0; x < width; x++) store(row + x * step, itemsize, levels[x]);
    }
  }
}

}  // namespace finishing

inline Picture planar_picture(const unsigned char* const* planes, const int* pitches,
                              const Format& format) {
  Picture picture{{}, {}, 1, format.depth > 8, 16 - format.depth};
  for (int plane = 0; plane < 3; plane++) {
    int source = planes[plane] ? plane : 0;  // A grey picture has only the first.
    picture.planes[plane] = planes[source];
    picture.pitches[plane] = pitches[source];
  }
  return picture;
}

// Writes one frame from a picture with three separate planes. `channel_step` is given apart,
// because a frame on its way to the GPU is packed more tightly than it will lie there.
FOR_EACH_PROCESSOR inline void finish_picture(const Picture& picture, const Transform& transform,
                                              int64_t channel_step, unsigned char* frame) {
  using namespace finishing;
  const int length = transform.columns[0].length;
  std::vector<int> lines, planes(3 * length), deep(3 * length);
  std::vector<uint8_t> bytes(3 * length);
  for (int y = 0; y < transform.height; y++) {
    filter_row<1>(picture, transform, 0, y, lines, &planes[0]);
    filter_row<2>(picture, transform, 1, y, lines, &planes[length]);
    unsigned char* row = frame + transform.origin + y * transform.row_step;
    if (transform.levels.top == 255) {
      colour_row(transform, planes.data(), length, bytes.data());
      store_row(transform, bytes.data(), length, channel_step, row);
      continue;
    }
    colour_row(transform, planes.data(), length, deep.data());
    for (int x = 0; transform.tones >= 0 && x < transform.width; x++) {
      map_tones(transform, deep[x], deep[length + x], deep[2 * length + x]);
    }
    store_row(transform, deep.data(), length, channel_step, row);
  }
}

}  // namespace core
