"""This package turns studies into results. `celery -A workers worker` finds its app in `workers.celery`."""
