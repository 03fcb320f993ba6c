"""Pixel data: decoding, greyscale presentation, background removal, orientation and quality checks."""
