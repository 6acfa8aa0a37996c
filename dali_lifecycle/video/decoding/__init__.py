"""From packets to frames, on NVDEC or the CPU."""
