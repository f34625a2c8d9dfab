"""Step execution: the embedded runner, Celery workers, and the child processes that both supervise."""
