"""What the glue for Lightning, transformers and Accelerate shares."""
