"""Components that several model families share: cropping, windows, the backbone and fused layers."""
