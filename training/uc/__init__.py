"""Training and generated pictures for the UC classifier."""
