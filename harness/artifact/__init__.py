"""What is stored: artifacts, the build cache and bundles."""
