"""Training and generated pictures for the acetowhite segmenter."""
