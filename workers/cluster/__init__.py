"""The broker, Celery workers, Flower, `up` and `doctor`."""
