"""Makes patches for the files that users wrote, and changes nothing else in them."""
