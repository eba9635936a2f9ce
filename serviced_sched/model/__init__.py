"""The product's data types, such as hosts, services and assignments, and their stored form."""
