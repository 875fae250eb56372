"""Settings to stages, fingerprints and resources."""
