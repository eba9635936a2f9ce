"""The product's own YAML and JSON format."""
