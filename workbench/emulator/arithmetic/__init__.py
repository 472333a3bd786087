"""What each instruction means for one lane, as the H100 computes it."""
