"""From the bytes of one file to its facts: containers, bitstreams and images."""
