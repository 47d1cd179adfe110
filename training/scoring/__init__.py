"""This package holds the predictions and metrics that training and evaluation share."""
