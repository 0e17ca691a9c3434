"""Parsing and validation of bundle configs and settings."""
