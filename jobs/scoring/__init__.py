"""What all scoring jobs share: staging into shards, the agreement check, and the merge."""
