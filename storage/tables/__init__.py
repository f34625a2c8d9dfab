"""Read and write input and output tables as streams of Arrow batches."""
