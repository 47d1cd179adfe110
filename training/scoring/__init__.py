"""The predictions and metrics that training and evaluation share."""
