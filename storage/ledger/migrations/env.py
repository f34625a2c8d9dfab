"""Alembic's entry point. The caller passes in a connection that already holds the write lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
