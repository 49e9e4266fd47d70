"""A spec: its schema, how it is loaded, and how it is resolved into a Job."""
