"""An emulated GPU, on which the product's real GPU code runs unchanged.

It proves results, addresses, ordering and the rules of graph capture. It says nothing about speed,
about races between blocks, or about what a real TensorRT engine computes.
"""
