"""What a model costs, with no compile and no TVM."""
