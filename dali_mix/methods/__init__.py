"""Augmentation methods. A method only draws parameters; the kernels apply them."""
