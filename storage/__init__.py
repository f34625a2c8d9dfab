"""Persistence: the ledger, the artifact store and users' tables."""
