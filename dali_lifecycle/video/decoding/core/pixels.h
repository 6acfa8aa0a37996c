// The arithmetic of a finished pixel. g++ and NVRTC both compile this file, and it uses whole
// numbers alone, so the CPU and the GPU give the same bytes. pixels.py repeats it in NumPy.
//
// Samples are scaled to 16 bits, filtered down the columns, rounded, filtered along the rows, and
// rounded again. A matrix then gives the levels, HDR is mapped to ordinary tones, and a table
// gives each level's value.
#pragma once

#ifdef __CUDACC_RTC__
#define SHARED __device__ inline
#else
#include <string.h>
#define SHARED [[gnu::always_inline]] inline
#endif

namespace core {

constexpr int WEIGHT_BITS = 14;  // A filter's weights add up to 1 << WEIGHT_BITS.
constexpr int HALF_WEIGHT = 1 << (WEIGHT_BITS - 1);

struct Picture {
  const unsigned char* planes[3];
  int pitches[3];
  int chroma_step;  // 2 where the two chroma planes are interleaved, and else 1.
  int wide;         // Samples have two bytes.
  int shift;        // Scales a sample to 16 bits.
};

// A filter along one axis. Its arrays are given as places in the words after the `Transform`.
struct Filter {
  int taps;
  int length;   // The outputs, rounded up for vector instructions.
  int firsts;   // For each output, the first sample that it reads.
  int weights;  // For each tap, the weight of each output.
  int copies;   // Each output is just the sample after the last one's.
};

// A level is (matrix x samples) >> shift, from 0 to `top`. The last column is an offset.
struct Levels {
  int matrix[3][4];
  int shift, top;
};

// colour.py makes and explains these tables.
struct Tones {
  static constexpr int GAIN_BITS = 12, GAMUT_BITS = 14, DOUBLINGS = 27;
  int luminance[3], gamut[3][3];
  int light[4096], gain[256 * DOUBLINGS + 1], level[256 * DOUBLINGS + 1];
};

struct Transform {
  unsigned long long table[3][256];
  long long origin, row_step, column_step, channel_step;
  Filter rows[2], columns[2];
  Levels levels;
  int height, width, channels, itemsize;
  int has_table;  // Without one, a level is its own value.
  int tones;      // Their place in the words, or -1.
};

SHARED const int* words_of(const Transform& transform) {
  return reinterpret_cast<const int*>(&transform + 1);
}

// From a weighted sum of samples to one sample of 16 bits.
SHARED int rounded(int sum, int shift) { return (sum * (1 << shift) + HALF_WEIGHT) >> WEIGHT_BITS; }

SHARED int level_of(const Levels& levels, int channel, int first, int second, int third) {
  const int* row = levels.matrix[channel];
  int level = (row[0] * first + row[1] * second + row[2] * third + row[3]) >> levels.shift;
  return level < 0 ? 0 : level > levels.top ? levels.top : level;
}

// Where a mix of three lights stands in a table: its exponent as a float, and its first 8 bits.
SHARED int place_of(const int* weights, const long long* light) {
  constexpr long long MOST = 1 << Tones::DOUBLINGS;
  long long mixed =
      (weights[0] * light[0] + weights[1] * light[1] + weights[2] * light[2]) >> Tones::GAMUT_BITS;
  float real = int(mixed < 1 ? 1 : mixed > MOST ? MOST : mixed);
  int bits;
  memcpy(&bits, &real, sizeof bits);
  return (bits >> 15) - (127 << 8);
}

// Replaces a pixel's HDR signals by its levels.
SHARED void map_tones(const Transform& transform, int& red, int& green, int& blue) {
  const Tones& tones = *reinterpret_cast<const Tones*>(words_of(transform) + transform.tones);
  long long light[3] = {tones.light[red], tones.light[green], tones.light[blue]};
  int gain = tones.gain[place_of(tones.luminance, light)];
  for (long long& channel : light) channel = channel * gain >> Tones::GAIN_BITS;
  red = tones.level[place_of(tones.gamut[0], light)];
  green = tones.level[place_of(tones.gamut[1], light)];
  blue = tones.level[place_of(tones.gamut[2], light)];
}

SHARED void store(unsigned char* address, int itemsize, unsigned long long bits) {
  switch (itemsize) {
    case 1:
      *address = bits;
      break;
    case 2:
      *reinterpret_cast<unsigned short*>(address) = bits;
      break;
    case 4:
      *reinterpret_cast<unsigned int*>(address) = bits;
      break;
    default:
      *reinterpret_cast<unsigned long long*>(address) = bits;
  }
}

#ifdef __CUDACC_RTC__

SHARED int filtered(const Picture& picture, const Transform& transform, int plane, int y, int x) {
  const Filter &rows = transform.rows[plane > 0], &columns = transform.columns[plane > 0];
  const int* words = words_of(transform);
  int step = plane ? picture.chroma_step : 1, total = 0;
  for (int across = 0; across < columns.taps; across++) {
    int column = (words[columns.firsts + x] + across) * step, sum = 0;
    for (int down = 0; down < rows.taps; down++) {
      long long row = words[rows.firsts + y] + down;
      const unsigned char* line = picture.planes[plane] + row * picture.pitches[plane];
      int sample =
          picture.wide ? reinterpret_cast<const unsigned short*>(line)[column] : line[column];
      sum += words[rows.weights + down * rows.length + y] * sample;
    }
    total += words[columns.weights + across * columns.length + x] * rounded(sum, picture.shift);
  }
  return rounded(total, 0);
}

// Each thread makes one pixel. finish.h does the same sums a row at a time.
extern "C" __global__ void finish_picture(Picture picture, const Transform* shared,
                                          unsigned char* frame) {
  const Transform& transform = *shared;
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= transform.width || y >= transform.height) return;
  int first = filtered(picture, transform, 0, y, x), second = filtered(picture, transform, 1, y, x),
      third = filtered(picture, transform, 2, y, x);
  int levels[3];
  for (int n = 0; n < 3; n++) levels[n] = level_of(transform.levels, n, first, second, third);
  if (transform.tones >= 0) map_tones(transform, levels[0], levels[1], levels[2]);
  unsigned char* pixel =
      frame + transform.origin + y * transform.row_step + x * transform.column_step;
  for (int n = 0; n < 3; n++) {
    if (n >= transform.channels) break;
    store(pixel + n * transform.channel_step, transform.itemsize,
          transform.has_table ? transform.table[n][levels[n]] : levels[n]);
  }
}

#endif

}  // namespace core
