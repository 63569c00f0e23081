"""The Cache-to-Cache paper's studies of a fuser and its models, for `kvmeld analyze`."""
