"""The label schema, and decoding of label files."""
