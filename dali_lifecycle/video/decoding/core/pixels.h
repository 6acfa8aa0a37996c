// The arithmetic of a finished pixel. g++ and NVRTC both compile this file, and it uses whole
// numbers alone, so the CPU and the GPU give the same bytes. pixels.py repeats it in NumPy.
//
// Samples are scaled to 16 bits, filtered down the columns, rounded, filtered along the rows, and
// rounded again. A matrix then gives three levels, and a table gives their values.
#pragma once

#ifdef __CUDACC_RTC__
#define SHARED __device__ inline
#else
#define SHARED [[gnu::always_inline]] inline
#endif

namespace core {

constexpr int WEIGHT_BITS = 14;  // A filter's weights add up to 1 << WEIGHT_BITS.
constexpr int MATRIX_BITS = 20;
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

struct Transform {
  unsigned long long table[3][256];
  long long origin, row_step, column_step, channel_step;
  Filter rows[2], columns[2];
  int matrix[3][4];
  int height, width, itemsize;
};

SHARED const int* words_of(const Transform& transform) {
  return reinterpret_cast<const int*>(&transform + 1);
}

// From a weighted sum of samples to one sample of 16 bits.
SHARED int rounded(int sum, int shift) { return (sum * (1 << shift) + HALF_WEIGHT) >> WEIGHT_BITS; }

SHARED int level_of(const int* row, int first, int second, int third) {
  int level = (row[0] * first + row[1] * second + row[2] * third + row[3]) >> MATRIX_BITS;
  return level < 0 ? 0 : level > 255 ? 255 : level;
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
  unsigned char* pixel =
      frame + transform.origin + y * transform.row_step + x * transform.column_step;
  for (int channel = 0; channel < 3; channel++) {
    int level = level_of(transform.matrix[channel], first, second, third);
    store(pixel + channel * transform.channel_step, transform.itemsize,
          transform.table[channel][level]);
  }
}

#endif

}  // namespace core
