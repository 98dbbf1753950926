"""From a data set to decoded pixels: order, read, decode, cache and prefetch."""
