"""This package reads clinical and laboratory data from headers and spreadsheets."""
