"""From facts to clips: which frames, and which part of them."""
