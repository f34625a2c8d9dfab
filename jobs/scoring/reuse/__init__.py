"""`--reuse`: copy the results that other jobs have stored for the same texts, model and parameters.

A reuse step matches a group of shards against those jobs by hash, and copies the matching results into the job's own
staged files. The shard's step then compares the texts, so a hash collision costs only a computation.
"""
