"""The SSD recipe against its peers, and loading annotations against pycocotools."""
