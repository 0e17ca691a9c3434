"""Conversion between the conventions of MONAI Label and 3D Slicer and those of leanseg."""
