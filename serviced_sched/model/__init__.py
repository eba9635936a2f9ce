"""The nouns of the product, and their stored form."""
