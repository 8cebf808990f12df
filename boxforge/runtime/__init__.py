"""Running a model: pictures in, boxes out. Only the `torch` backend needs torch."""
