"""Data sets, recipes, trainers and generated studies."""
