"""This package holds data sets, recipes, trainers, evaluation and generated studies."""
