"""What competes: each module builds the recipes from one library's parts."""
