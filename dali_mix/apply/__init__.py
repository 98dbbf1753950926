"""One launcher for each kernel. Drawn tables and pixels go in, and tensors come out."""
