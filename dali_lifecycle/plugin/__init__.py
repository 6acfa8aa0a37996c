"""Drop-in replacements for the iterators of `nvidia.dali.plugin`."""
