"""Running an artifact. It needs numpy and TVM's runtime libraries, and no compiler."""
