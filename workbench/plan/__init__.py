"""Planning: from shapes, strides and types to launches. Pure, and the same with or without a GPU."""
