"""Read and rewrite the files of a checkpoint. torch is imported only for formats that require it."""
