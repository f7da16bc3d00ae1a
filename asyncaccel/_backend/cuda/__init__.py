"""The CUDA backend: a stream and a native callback thread for each executor."""
