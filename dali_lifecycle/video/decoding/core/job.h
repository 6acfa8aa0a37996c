// A job as the core keeps it, and its packets in the form that both decoders take.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "transform.h"

namespace core {

struct Job {
  explicit Job(const JobRequest& request) : Job(*request.header, request.data) {}

  Job(const JobHeader& header, const uint8_t* data)
      : ticket(header.ticket),
        group(header.group),
        follows(header.follows),
        pauses(header.pauses),
        decoder(header.codec.decoder),
        pixel_format(header.codec.pixel_format),
        format(header.format),
        nvdec_codec(header.nvdec_codec),
        codec_tag(header.codec.tag),
        reorder_depth(header.codec.reorder_depth),
        length_bytes(header.codec.length_bytes),
        data(data),
        data_size(header.data_size) {
    const void* at = &header + 1;
    take<int64_t>(at, header.packet_count, numbers);
    take<int64_t>(at, header.packet_count, offsets);
    take<int64_t>(at, header.packet_count, sizes);
    take<int64_t>(at, header.output_count, outputs);
    take<Target>(at, header.target_count, targets);
    take<View>(at, header.view_count, views);
    take<uint8_t>(at, header.preamble_size, preamble);
    for (int64_t& offset : offsets) offset -= header.data_start;
    std::stable_sort(targets.begin(), targets.end(), by_packet);
  }

  // A job that has a decoder made for videos like this one, and that writes nothing.
  std::shared_ptr<const Job> warm_up() const {
    auto job = std::make_shared<Job>(*this);
    job->own_data = std::make_shared<std::vector<uint8_t>>();
    if (has_packet(0)) job->own_data->assign(data + offsets[0], data + offsets[0] + sizes[0]);
    job->data = job->own_data->data();
    job->data_size = job->own_data->size();
    job->offsets = {0};
    job->sizes = {int32_t(job->data_size)};
    job->outputs = {numbers[0]};
    job->follows = -1;
    job->pauses = false;
    job->views.clear();
    job->targets.clear();
    return job;
  }

  bool is_warm_up() const { return own_data != nullptr; }

  bool is_sequel() const { return follows >= 0; }

  int packets() const { return sizes.size(); }
  int64_t pixels() const { return int64_t(format.height) * format.width * packets(); }

  // Where a decoder goes on that has had the video's packets up to the number `fed`.
  int first_after(int fed) const {
    return std::upper_bound(numbers.begin(), numbers.end(), fed) - numbers.begin();
  }

  // The frames that are made of a packet's picture.
  std::vector<Target> targets_of(int64_t packet) const {
    auto found = std::equal_range(targets.begin(), targets.end(), Target{packet, 0, 0}, by_packet);
    return {found.first, found.second};
  }

  std::vector<TransformBlock> transforms() const {
    std::vector<TransformBlock> blocks;
    for (const View& view : views) blocks.emplace_back(view, format);
    return blocks;
  }

  // Puts a packet into `bytes`, with start codes for lengths, and the first after the preamble.
  void read_packet(int packet, std::vector<uint8_t>& bytes) const {
    require(has_packet(packet), "a packet is cut off");
    const uint8_t *at = data + offsets[packet], *end = at + sizes[packet];
    bytes.assign(preamble.begin(), packet || is_sequel() ? preamble.begin() : preamble.end());
    if (!length_bytes) {
      bytes.insert(bytes.end(), at, end);
      return;
    }
    while (at < end) {
      require(end - at > length_bytes, "a packet is malformed");
      int64_t length = 0;
      for (int byte = 0; byte < length_bytes; byte++) length = length << 8 | *at++;
      require(0 < length && length <= end - at, "a packet is malformed");
      for (uint8_t byte : {0, 0, 0, 1}) bytes.push_back(byte);
      bytes.insert(bytes.end(), at, at + length);
      at += length;
    }
  }

  bool has_packet(int packet) const {
    return offsets[packet] >= 0 && sizes[packet] > 0 &&
           sizes[packet] <= data_size - offsets[packet];
  }

  // Copies so many values, and moves `at` past them.
  template <class Stored, class Kept>
  static void take(const void*& at, int count, std::vector<Kept>& values) {
    auto* first = static_cast<const Stored*>(at);
    values.assign(first, first + count);
    at = first + count;
  }

  static bool by_packet(const Target& one, const Target& other) {
    return one.packet < other.packet;
  }

  int64_t ticket, group, follows;
  bool pauses;
  std::string decoder, pixel_format;
  Format format;
  int nvdec_codec, codec_tag, reorder_depth, length_bytes;
  const uint8_t* data;
  int64_t data_size;
  std::shared_ptr<std::vector<uint8_t>> own_data;
  std::vector<uint8_t> preamble;
  std::vector<int32_t> numbers;
  std::vector<int64_t> offsets;
  std::vector<int32_t> sizes, outputs;
  std::vector<View> views;
  std::vector<Target> targets;
};

}  // namespace core
