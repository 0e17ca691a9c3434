"""Prediction from a plan and a network."""
