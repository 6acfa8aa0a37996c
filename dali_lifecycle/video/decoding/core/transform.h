// From a view to the filters that make it. pixels.py computes the same weights.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "pixels.h"
#include "support.h"

namespace core {

constexpr int LANES = 8;
constexpr int MAX_SIDE = 16384;

// A `Transform` and its filters in one block of memory, which the GPU gets in one copy.
class TransformBlock {
 public:
  TransformBlock(const View& view, const Format& format) {
    Transform head{};
    // These keep every look-up within its table.
    require(view.tones ? view.levels.top == 4095 : !view.table || view.levels.top == 255,
            "a view's levels do not fit its tables");
    if ((head.has_table = !!view.table)) std::memcpy(head.table, view.table, sizeof head.table);
    head.levels = view.levels;
    head.channels = view.channels;
    head.origin = view.origin;
    head.row_step = view.row_step;
    head.column_step = view.column_step;
    head.channel_step = view.channel_step;
    head.height = view.height;
    head.width = view.width;
    head.itemsize = view.itemsize;
    std::vector<int> words;
    for (int chroma : {0, 1}) {
      int height = -(-format.height >> (chroma * format.chroma_row_shift));
      int width = -(-format.width >> (chroma * format.chroma_column_shift));
      head.rows[chroma] =
          add_filter(words, view.interpolation, view.rows[chroma], height, view.height);
      head.columns[chroma] =
          add_filter(words, view.interpolation, view.columns[chroma], width, view.width);
    }
    head.tones = view.tones ? words.size() : -1;
    if (auto* tones = reinterpret_cast<const int*>(view.tones)) {
      words.insert(words.end(), tones, tones + sizeof(Tones) / sizeof(int));
    }
    words.resize(words.size() + words.size() % 2);  // A block that follows must be aligned too.
    bytes_.resize(sizeof head + words.size() * sizeof(int));
    std::memcpy(bytes_.data(), &head, sizeof head);
    std::memcpy(bytes_.data() + sizeof head, words.data(), words.size() * sizeof(int));
  }

  const Transform& get() const { return *reinterpret_cast<const Transform*>(bytes_.data()); }
  const std::vector<unsigned char>& bytes() const { return bytes_; }

 private:
  // The filter's shape, in steps of 1 / 65536, at a distance of 0 or more.
  static int64_t shape_at(Interpolation kind, double x) {
    double weight = kind == NEAREST ? 1 : std::max(0.0, 1 - x);
    if (kind == BICUBIC) {
      weight = x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
      weight = x < 2 ? weight : 0;
    }
    return std::floor(weight * 65536 + 0.5);
  }

  // The filter widens as the picture shrinks, as in DALI's and torchvision's antialiased resize.
  // Beyond the span's limits, the outermost sample is repeated.
  static Filter add_filter(std::vector<int>& words, Interpolation kind, const Span& span,
                           int samples, int outputs) {
    require(0 <= span.low && span.low < span.high && span.high <= samples && 0 < outputs &&
                outputs <= MAX_SIDE && span.start < span.end && -MAX_SIDE < span.start &&
                span.end < 2 * MAX_SIDE,
            "a view lies outside its picture");
    const double scale = (span.end - span.start) / outputs, width = std::max(1.0, scale);
    const double reach = kind == NEAREST ? 0.5 : kind == BICUBIC ? 2 * width : width;
    auto centre = [&](int output) { return span.start + (output + 0.5) * scale; };
    auto first = [&](double at) { return int(std::floor(at - (reach - 0.5))); };
    auto last = [&](double at) { return std::max(first(at), int(std::ceil(at + (reach - 1.5)))); };
    auto inside = [&](int sample) { return std::clamp(sample, span.low, span.high - 1); };

    Filter filter{1, (outputs + LANES - 1) / LANES * LANES, int(words.size()), 0, false};
    for (int output = 0; output < outputs; output++) {
      double at = centre(output);
      filter.taps = std::max(filter.taps, inside(last(at)) - inside(first(at)) + 1);
    }
    filter.weights = filter.firsts + filter.length;
    words.resize(filter.weights + filter.taps * filter.length);
    for (int output = 0; output < filter.length; output++) {
      double at = centre(std::min(output, outputs - 1));
      auto shape = [&](int sample) { return shape_at(kind, std::abs(sample + 0.5 - at) / width); };
      const int from = first(at), to = last(at);
      const int start = std::min(inside(from), span.high - filter.taps);
      words[filter.firsts + output] = start;
      int64_t total = 0, sum = 0, given = 0;
      for (int sample = from; sample <= to; sample++) total += shape(sample);
      // Rounding the running sum, and not each weight, keeps the total exact.
      for (int sample = from; sample <= to; sample++) {
        sum += shape(sample);
        // A sum may be negative, and adding the total makes the division round it down too.
        int64_t due = (((sum + total) << WEIGHT_BITS) + total / 2) / total - (1 << WEIGHT_BITS);
        words[filter.weights + (inside(sample) - start) * filter.length + output] += due - given;
        given = due;
      }
    }
    filter.copies = filter.taps == 1;
    for (int output = 1; output < outputs; output++) {
      filter.copies &= words[filter.firsts + output] == words[filter.firsts] + output;
    }
    return filter;
  }

  std::vector<unsigned char> bytes_;
};

}  // namespace core
