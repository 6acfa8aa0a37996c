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
  TransformBlock(const View& view, const Format& format, const Values& values) {
    Transform head{};
    std::memcpy(head.table, values.table, sizeof head.table);
    std::memcpy(head.matrix, view.matrix, sizeof head.matrix);
    head.origin = view.origin;
    head.row_step = view.row_step;
    head.column_step = view.column_step;
    head.channel_step = view.channel_step;
    head.height = view.height;
    head.width = view.width;
    head.itemsize = values.itemsize;
    std::vector<int> words;
    for (int chroma : {0, 1}) {
      int height = -(-format.height >> (chroma * format.chroma_row_shift));
      int width = -(-format.width >> (chroma * format.chroma_column_shift));
      head.rows[chroma] = add_filter(words, view.rows[chroma], height, view.height);
      head.columns[chroma] = add_filter(words, view.columns[chroma], width, view.width);
    }
    bytes_.resize(sizeof head + words.size() * sizeof(int));
    std::memcpy(bytes_.data(), &head, sizeof head);
    std::memcpy(bytes_.data() + sizeof head, words.data(), words.size() * sizeof(int));
  }

  const Transform& get() const { return *reinterpret_cast<const Transform*>(bytes_.data()); }
  const std::vector<unsigned char>& bytes() const { return bytes_; }

 private:
  // A triangle that widens as the picture shrinks, as in DALI's and torchvision's antialiased
  // resize. Beyond the span's limits, the outermost sample is repeated.
  static Filter add_filter(std::vector<int>& words, const Span& span, int samples, int outputs) {
    require(0 <= span.low && span.low < span.high && span.high <= samples && 0 < outputs &&
                outputs <= MAX_SIDE && span.start < span.end && -MAX_SIDE < span.start &&
                span.end < 2 * MAX_SIDE,
            "a view lies outside its picture");
    double scale = (span.end - span.start) / outputs, reach = std::max(1.0, scale);
    auto centre = [&](int output) { return span.start + (output + 0.5) * scale; };
    auto first = [&](double at) { return int(std::floor(at - reach + 0.5)); };
    auto last = [&](double at) { return int(std::ceil(at + reach - 0.5)) - 1; };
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
      auto shape = [&](int sample) {
        return int64_t(std::max(0.0, 1 - std::abs(sample + 0.5 - at) / reach) * 65536 + 0.5);
      };
      const int from = first(at), to = last(at);
      const int start = std::min(inside(from), span.high - filter.taps);
      words[filter.firsts + output] = start;
      int64_t total = 0, sum = 0, given = 0;
      for (int sample = from; sample <= to; sample++) total += shape(sample);
      // Rounding the running sum, and not each weight, keeps the total exact.
      for (int sample = from; sample <= to; sample++) {
        sum += shape(sample);
        int64_t due = ((sum << WEIGHT_BITS) + total / 2) / total;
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
