"""Does a network learn as well through dali_mix as through timm, and what does each method add?"""
