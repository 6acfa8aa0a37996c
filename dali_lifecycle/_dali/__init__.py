"""The thin layer over DALI itself: its private attributes, its errors and its tensors."""
