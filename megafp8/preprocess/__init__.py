"""From text files to token datasets."""
