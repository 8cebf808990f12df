"""TensorRT engines: building them, caching them, and their files."""
