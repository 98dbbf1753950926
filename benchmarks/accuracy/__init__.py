"""What each method adds where a network overfits, beside timm's version of it."""
